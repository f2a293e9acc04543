/* The way from the packs to device memory: the ordinary pipeline, or cuFile. */
#pragma once

#include "common/gpu/pipeline.h"

/* One for a restore, which its threads share. Set the first two. */
struct io_path {
    struct snapshot *snapshot;
    enum reading reading;
    _Atomic uint64_t cufile_bytes; /* of device memory that cuFile filled, and rightly */
};

/* By the value of --io, which may be NULL, or else by GPUSNAP_IO. */
int io_path_find_reading(const char *option, enum reading *ret_reading);

/* Loads the chunks and verifies them. Call cufile_close() after the last. */
int io_path_load(struct io_path *io_path, struct workspace *workspace,
                 const struct chunk_list *chunks, struct progress *progress);

/* "cached", "direct" or "cufile". */
const char *io_path_taken(const struct io_path *io_path);
