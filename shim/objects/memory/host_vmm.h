/* VMM memory on the host. The CPU may touch it at any time, and the driver's own vanishes in its
 * checkpoint. So each handle is a file in memory, and each mapping is that file's pages,
 * registered. Those stay in place through a suspend, CRIU carries them, and the file itself is what
 * is exported. */
#pragma once

#include "shim/objects/object.h"

/* False if it is left to the driver. */
bool host_vmm_create(const CUmemAllocationProp *properties, size_t size,
                     CUmemGenericAllocationHandle *ret_handle);
bool host_vmm_import(int fd, CUmemGenericAllocationHandle *ret_handle);

bool host_vmm_has(CUmemGenericAllocationHandle handle);

/* These take a handle that it has. */
CUresult host_vmm_release(CUmemGenericAllocationHandle handle);
CUresult host_vmm_export(CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                         int *ret_fd);
CUresult host_vmm_properties(CUmemGenericAllocationHandle handle, CUmemAllocationProp *ret);

/* The range is reserved, and holds no device memory. `continues` is whether a copy may run into it
 * from the mapping before. */
CUresult host_vmm_map(CUmemGenericAllocationHandle handle, uint64_t address, uint64_t size,
                      uint64_t offset, bool continues);

/* How much of the range, from its start, is all its mappings or all not. */
uint64_t host_vmm_span(uint64_t address, uint64_t size, bool *ret_is_mapped);

/* These take a range that is all its mappings. */
CUresult host_vmm_unmap(CUdeviceptr address, size_t size);
CUresult host_vmm_set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *grants,
                             size_t count);

/* Each is false if it has no mapping at the address. */
bool host_vmm_find(uint64_t address, CUdeviceptr *ret_start, size_t *ret_size);
bool host_vmm_retain(uint64_t address, CUmemGenericAllocationHandle *ret_handle);
bool host_vmm_access(uint64_t address, const CUmemLocation *location, unsigned long long *ret);

/* A registration ends with its context, and a mapping must not. Call this when the program has made
 * or ended one. */
void host_vmm_register_again(void);
