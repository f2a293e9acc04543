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

void doctor_check_library(struct doctor *doctor);
void doctor_check_store(struct doctor *doctor, const char *path);
void doctor_check_huge_pages(struct doctor *doctor);

#define START_AGENT "`sudo systemctl enable --now gpusnap-agent`"

/* Whether this user can dump with no agent. If not, the verdict is `fault`. */
void doctor_check_criu(struct doctor *doctor, enum verdict fault);
void doctor_check_rclone(struct doctor *doctor);

/* The driver, its GPUs and the arena; and unless `stored` is NULL, whether they suit it. */
void doctor_check_gpus(struct doctor *doctor, const struct stored *stored);

/* The I/O path to each GPU. Call it after cufile_prepare() and doctor_check_gpus(). */
void doctor_check_io_paths(struct doctor *doctor, const char *store_path, enum reading reading);

enum cufile_reach {
    CUFILE_ABSENT,
    CUFILE_BROKEN,
    CUFILE_WITHOUT_MODULE,
    CUFILE_WITHOUT_DRIVES,
    CUFILE_DIRECT,
};

struct io_support {
    enum reading reading;
    enum cufile_reach cufile;
};

void doctor_check_io_path(struct doctor *doctor, int ordinal, struct io_support io,
                          struct attachment gpu,
                          const struct attachment *drive); /* NULL for a store in RAM */

/* Shortens a path to the part of it that exists. Returns 0 or a negative errno. */
int doctor_find_existing(char *path, struct statfs *ret_status);
