/* Legacy IPC of cuMemAlloc memory. The importer maps the whole block, and reaches one allocation.
 */
#include "tests/driver/capture.h"
#include "tests/driver/gpus.h"
#include "tests/driver/memory.h"
#include "tests/driver/ticket.h"

/* What the ticket's file holds. */
struct description {
    int64_t contents; /* the exporter's descriptor */
    uint64_t gpu_serial, block_size, offset, size;
};

struct import {
    struct region region;
    struct ticket ticket;
    unsigned opens;
    struct import *next;
};

static struct import *imports;

void memory_end_export(struct region *region) {
    ticket_revoke(region->ticket);
    free(TAKE(region->ticket));
    backing_end_loan(region->backing);
    ipc_object_count--;
}

static CUresult export_region(struct region *region) {
    int contents;
    CHECK(backing_lend(region->backing, &contents));
    struct ticket ticket;
    if (ticket_issue(TICKET_MEMORY, &ticket) != CUDA_SUCCESS) {
        backing_end_loan(region->backing);
        return CUDA_ERROR_MAP_FAILED;
    }
    region->ticket = duplicate(&ticket, sizeof ticket);
    ipc_object_count++;
    struct description description = {contents, gpu_of(region->device)->serial,
                                      region->mapping_size, region->start - region->mapping_start,
                                      region->size};
    if (pwrite_all((int)ticket.fd, &description, sizeof description, 0) == 0)
        return CUDA_SUCCESS;
    memory_end_export(region);
    return CUDA_ERROR_MAP_FAILED;
}

/* An address inside an allocation gives the handle of the whole. */
CUresult cuIpcGetMemHandle(CUipcMemHandle *ret_handle, CUdeviceptr address) {
    ENTER_CONTEXT(context);
    struct region *region = region_at(address);
    REQUIRE(ret_handle && region && region->kind == REGION_ALLOCATED, INVALID_VALUE);
    if (!region->ticket)
        CHECK(export_region(region));
    ticket_to_handle(region->ticket, ret_handle->reserved);
    return CUDA_SUCCESS;
}

static void import_finish(void *object) {
    struct import *import = object;
    region_withdraw(&import->region);
    addresses_release(import->region.mapping_start, import->region.mapping_size);
    backing_free(import->region.backing);
    LL_DELETE(imports, import);
    ipc_object_count--;
}

static CUresult import_new(struct context *context, CUipcMemHandle handle,
                           struct import **ret_import) {
    struct ticket ticket;
    AUTO_CLOSE int file = -1;
    CHECK(ticket_open(handle.reserved, TICKET_MEMORY, &ticket, &file));
    struct description description;
    REQUIRE(pread_all(file, &description, sizeof description, 0) == 0, INVALID_HANDLE);
    CUdevice device;
    CHECK(gpu_device(description.gpu_serial, &device));
    AUTO_CLOSE int contents = ticket_open_beside(&ticket, description.contents);
    struct backing *backing;
    CHECK(backing_borrow(contents, description.block_size, &backing));
    uint64_t start = addresses_reserve(0, description.block_size, GRANULE);
    if (!start) {
        backing_free(backing);
        return CUDA_ERROR_MAP_FAILED;
    }

    struct import *import = object_new(KIND_UNNAMED, sizeof *import, context, import_finish);
    struct region *region = &import->region;
    region->kind = REGION_IMPORTED;
    region->device = device;
    region->start = start + description.offset;
    region->size = description.size;
    region->backing = backing;
    region->mapping_start = start;
    region->mapping_size = description.block_size;
    region_publish(region);
    import->ticket = ticket;
    LL_PREPEND(imports, import);
    ipc_object_count++;
    return ANSWER(ret_import, import);
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *ret_address, CUipcMemHandle handle, unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(ret_address && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    CHECK(capture_forbid_unsafe_call());
    struct import *import = imports;
    while (import && (import->region.object.context != context ||
                      memcmp(&import->ticket, &handle, sizeof import->ticket) != 0))
        import = import->next;
    if (!import)
        CHECK(import_new(context, handle, &import));
    import->opens++;
    return ANSWER(ret_address, import->region.start);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER_CONTEXT(context);
    struct import *import;
    LL_SEARCH_SCALAR(imports, import, region.start, address);
    REQUIRE(import, INVALID_VALUE);
    if (import->opens == 1)
        return memory_free(address, 1U << REGION_IMPORTED);
    import->opens--;
    return CUDA_SUCCESS;
}
