/* Memory that the program makes and maps itself. Each of its handles is also mapped as a region of
 * the arena, which is how it is saved and loaded, whether the program has it mapped once, twice or
 * not at all. That region's address is the handle that the program holds, so it never changes.
 * A physical that is imported has no region: its exporter saves it. */
#pragma once

#include "shim/objects/memory/arena.h"

/* The objects whose `handle` and size give the part of a region that is in use. */
#define CONTENT_TYPES (RECORD_BIT(ALLOCATION) | RECORD_BIT(PHYSICAL))

/* What can be made again only once the regions are there. */
#define VMM_TYPES (RECORD_BIT(PHYSICAL) | RECORD_BIT(MAPPING))

/* The driver's handle for one of the program's. Any other value passes unchanged. */
CUmemGenericAllocationHandle to_driver_memory(CUmemGenericAllocationHandle handle);

/* NULL unless it is a handle that we gave. */
struct object *physical_find(CUmemGenericAllocationHandle handle);

/* Counts one more retain of the program's, and gives its handle. */
CUmemGenericAllocationHandle physical_retain(struct object *physical);

/* `fd` is the driver's descriptor, and `flags` are those of the exporter's physical. */
int physical_import(int fd, uint64_t flags, struct object **ret_physical);

/* After physical_tear_down(), with its mappings. */
int physical_import_again(struct object *physical, int fd);

/* Unmaps and releases it. */
int physical_tear_down(struct object *physical);

/* Whether the program has mapped memory there for which it did not ask for this PHYSICAL_ flag. */
bool mapping_lacks(uint64_t address, uint64_t flag);

/* From now on it is neither saved nor torn down, and nor are its mappings. */
void physical_leave_alone(struct object *physical);

/* Tears down all that are saved, so that the regions alone keep the memory. */
int vmm_tear_down(void);
