/* The bytes in modules' globals, on their way to and from a snapshot. The gate is closed. */
#pragma once

#include "common/store/writer.h"
#include "shim/objects/object.h"

struct globals {
    struct global_copy {
        struct record *record;
        struct object *context;
        uint64_t address; /* now */
        unsigned char *bytes;
        void *kept; /* its saved contents, in a copy that has no store */
    } * copies;
    size_t count;
    unsigned char *bytes;
};

/* Lists the live globals. */
int globals_list(struct globals *ret_globals);

/* Copies each listed global to the host. */
int globals_read(struct globals *globals);

int globals_save(struct store_writer *writer, const struct globals *globals);

/* Gives each global that has been read the contents that its record names. With no snapshot, they
 * are those that it has kept. */
int globals_load(struct snapshot *snapshot, const struct globals *globals);

void globals_free(struct globals *globals);
