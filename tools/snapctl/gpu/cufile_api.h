/* The part of libcufile.so.0 that we use, so that the build does not need cufile.h. */
#pragma once

#include <stddef.h>
#include <sys/types.h>

#define CUFILE_BY_DESCRIPTOR 1

struct cufile_status {
    int error; /* 0, or from 5001 up */
    int driver_error;
};

struct cufile_source {
    int type;
    _Alignas(void *) int fd;
    const void *operations;
};

struct cufile_properties {
    unsigned module_major, module_minor;
    size_t poll_threshold, largest_read;
    unsigned drives;   /* a bit for each kind that can go direct */
    unsigned rest[63]; /* more than any release fills */
};

struct cufile_file;

#define CUFILE_ENTRIES(ENTRY)                                                                      \
    ENTRY(struct cufile_status, cuFileGetVersion, (int *ret_version))                              \
    ENTRY(struct cufile_status, cuFileDriverOpen, (void))                                          \
    ENTRY(struct cufile_status, cuFileDriverClose_v2, (void))                                      \
    ENTRY(struct cufile_status, cuFileDriverGetProperties, (struct cufile_properties * ret))       \
    ENTRY(struct cufile_status, cuFileHandleRegister,                                              \
          (struct cufile_file * *ret_file, struct cufile_source * source))                         \
    ENTRY(void, cuFileHandleDeregister, (struct cufile_file * file))                               \
    ENTRY(struct cufile_status, cuFileBufRegister, (const void *buffer, size_t size, int flags))   \
    ENTRY(struct cufile_status, cuFileBufDeregister, (const void *buffer))                         \
    ENTRY(ssize_t, cuFileRead,                                                                     \
          (struct cufile_file * file, void *buffer, size_t size, off_t offset, off_t at))
