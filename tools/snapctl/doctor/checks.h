/* The checks of `snapctl doctor`. */
#pragma once

#include <sys/vfs.h>

#include "tools/snapctl/gpu/topology.h"
#include "tools/snapctl/snapshot/open.h"

enum verdict {
    VERDICT_OK,
    VERDICT_WARN, /* it works, but could work better */
    VERDICT_FAIL,
};

struct finding {
    const char *check;
    enum verdict verdict;
    const char *remedy; /* or NULL */
    char *detail;
};

/* Start from {0}. */
struct doctor {
    struct finding *findings;
    size_t count, capacity;
};

__attribute__((format(printf, 5, 6))) void doctor_note(struct doctor *doctor, const char *check,
                                                       enum verdict verdict, const char *remedy,
                                                       const char *detail_format, ...);
void doctor_free(struct doctor *doctor);

void check_library(struct doctor *doctor);
void check_store(struct doctor *doctor, const char *path);
void check_huge_pages(struct doctor *doctor);

/* The driver, its GPUs and the arena; and unless `stored` is NULL, whether they suit it. */
void check_gpus(struct doctor *doctor, const struct stored *stored);

/* How bytes would get from the store to each GPU. Call it after cufile_prepare() and check_gpus().
 */
void check_io_paths(struct doctor *doctor, const char *store_path, enum reading reading);

enum cufile_reach {
    CUFILE_ABSENT,
    CUFILE_BROKEN,
    CUFILE_WITHOUT_MODULE,
    CUFILE_WITHOUT_DRIVES,
    CUFILE_DIRECT,
};

struct ways {
    enum reading reading;
    enum cufile_reach cufile;
};

void check_io_path(struct doctor *doctor, int ordinal, struct ways ways, struct attachment gpu,
                   const struct attachment *drive); /* NULL for a store in RAM */

/* Shortens a path to the part of it that exists. Returns 0 or a negative errno. */
int find_existing(char *path, struct statfs *ret_status);
