/* What the program gets when it exports VMM memory, in place of the driver's descriptor, which
 * would keep the old memory through a suspend and which CRIU cannot carry.
 *
 * Each is the same small file, opened anew. The file names the process, and the descriptor's offset
 * the object. Each descriptor, and each import, locks a byte in the object's range of the file. So
 * the exporter can tell whether anyone still holds the object, however the others end. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "common/gpu/driver.h"
#include "common/protocol/protocol.h"

/* Whether the library makes every export by these CU_MEM_HANDLE_TYPEs, and the driver none. */
bool exports_are_ours(unsigned types);

/* Calls must not overlap. */
CUresult descriptor_make(const struct ipc_handle *ipc_handle, int *ret_fd);

/* Reads the last bytes of a file in memory. Returns their offset, or -1 for any other descriptor.
 */
off_t descriptor_read_label(int fd, void *ret_label, size_t size);

/* False if it is any other descriptor. */
bool descriptor_read(int fd, struct ipc_handle *ret_handle);

/* For the exporter. */
bool descriptor_is_held(uint64_t id);

/* For an importer, which holds the object from its import until its release. `serial` tells that
 * import from others. Calls must not overlap. Without a descriptor to spare, nothing is held. */
void descriptor_hold(int fd, const struct ipc_handle *ipc_handle, uint64_t serial);
void descriptor_let_go(const struct ipc_handle *ipc_handle, uint64_t serial);
