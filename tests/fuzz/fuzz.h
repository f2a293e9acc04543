/* libFuzzer targets for the parsers. One program holds them all, and GPUSNAP_FUZZ names one.
 * tools/fuzz builds and runs it. */
#pragma once

#include <string.h>

#include "common/base/failure.h"
#include "common/base/util.h"

struct target {
    const char *name;
    void (*run)(const uint8_t *bytes, size_t size);
    void (*seed)(void); /* calls add_seed() with inputs that the parser accepts; may be NULL */
};

/* Each ends with an entry that has no name. */
extern const struct target store_targets[], index_targets[], message_targets[], agent_targets[];

void add_seed(const void *bytes, size_t size);
void add_file_as_seed(int fd);

/* A parser gives a result or a reason. Returns whether it was a result. */
bool is_accepted(int result);

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
_Noreturn void give_up(const char *condition, const char *file, int line);
