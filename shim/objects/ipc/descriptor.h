/* What the program gets when it exports VMM memory, in place of the driver's descriptor, which
 * would keep the old memory through a suspend and which CRIU cannot carry.
 *
 * Each is the same small file, opened anew. The file names the process, and the descriptor's offset
 * the object. It also locks the byte at that offset, which shows whether it is still open anywhere.
 */
#pragma once

#include <stdbool.h>

#include "common/gpu/driver.h"
#include "common/protocol/protocol.h"

/* Whether every export by these CU_MEM_HANDLE_TYPEs is ours to make. */
bool descriptor_covers(unsigned types);

/* Calls must not overlap. */
CUresult descriptor_make(const struct ipc_handle *ipc_handle, int *ret_fd);

/* False if it is any other descriptor. */
bool descriptor_read(int fd, struct ipc_handle *ret_handle);

bool descriptor_is_open(uint64_t id);
