/* NVIDIA's cuFile, loaded on demand. Only snapctl may use it: in a program, its threads and its
 * calls would park at the closed gate. It refuses tmpfs, and drives that udev has not described,
 * as in most containers. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "tools/snapctl/gpu/driver.h"

/* cuFile writes a log into the current folder unless the environment names another place. Call the
 * first before any thread starts, and the second before becoming another program. */
void cufile_prepare(void);
void cufile_unprepare(void);

/* Whether the nvidia-fs module is there. Without it, cuFile copies through host memory. */
bool cufile_has_module(void);

/* Any thread may call these two at any time. Opening loads it too, and takes some 0.3 s. */
int cufile_load(void);
int cufile_open(void);

/* Does nothing unless it is open. Its files and buffers must be gone. It ends every primary context
 * of the process, since cuFile never releases those that it has retained. */
void cufile_close(void);

/* The rest need it open. */

/* Whether any storage driver has made itself known to nvidia-fs. */
bool cufile_has_drives(void);

struct cufile_file;
int cufile_add_file(int fd, struct cufile_file **ret_file);
void cufile_remove_file(struct cufile_file *file);

/* Lets drives write straight into the buffer. Reads work without that, more slowly. */
bool cufile_add_buffer(CUdeviceptr buffer, size_t size);
void cufile_remove_buffer(CUdeviceptr buffer);

/* Reads up to `size` bytes into the start of the buffer, and fails with fewer than `needed`. */
int cufile_read(struct cufile_file *file, CUdeviceptr buffer, size_t size, uint64_t offset,
                size_t needed);
