#include "tools/snapctl/gpu/memory_loader.h"

#include "tools/snapctl/base/output.h"

static int compare_addresses(const void *a, const void *b) {
    uint64_t first = (*(const struct record *const *)a)->handle;
    uint64_t second = (*(const struct record *const *)b)->handle;
    return (first > second) - (first < second);
}

int gpu_memory_read(struct gpu_memory *gpu_memory, struct snapshot *snapshot,
                    const struct blob *log, const struct share *share) {
    gpu_memory->device = share->device;
    TRY(log_read_blob(snapshot, log, &gpu_memory->log));
    gpu_memory->regions = allocate(gpu_memory->log.count, sizeof *gpu_memory->regions);
    for (size_t i = 0; i < gpu_memory->log.count; i++) {
        const struct record *record = &gpu_memory->log.records[i];
        if (record->type == RECORD_REGION && record->memory.device == share->known_as) {
            gpu_memory->regions[gpu_memory->region_count++] = record;
            gpu_memory->region_bytes += record->memory.size;
        }
    }
    qsort(gpu_memory->regions, gpu_memory->region_count, sizeof *gpu_memory->regions,
          compare_addresses);
    gpu_memory->context_bytes =
        share->needed_bytes - MIN(share->needed_bytes, gpu_memory->region_bytes);
    return 0;
}

int gpu_memory_allocate(struct gpu_memory *gpu_memory) {
    CUdevice device = gpu_memory->device;
    if (!gpu_memory->region_count)
        return 0;
    gpu_memory->handles = allocate(gpu_memory->region_count, sizeof *gpu_memory->handles);
    TRY(DRIVER_CALL(cuMemAddressReserve, &gpu_memory->window, gpu_memory->region_bytes, 0, 0, 0));
    for (size_t i = 0; i < gpu_memory->region_count; i++) {
        uint64_t size = gpu_memory->regions[i]->memory.size;
        TRY(driver_check(driver_create_memory(device, size, &gpu_memory->handles[i]),
                         "cuMemCreate"));
        gpu_memory->handle_count++;
        TRY(DRIVER_CALL(cuMemMap, gpu_memory->window + gpu_memory->mapped_bytes, size, 0,
                        gpu_memory->handles[i], 0));
        gpu_memory->mapped_bytes += size;
    }
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return DRIVER_CALL(cuMemSetAccess, gpu_memory->window, gpu_memory->region_bytes, &access, 1);
}

int gpu_memory_load(struct gpu_memory *gpu_memory, struct io_path *io_path,
                    struct progress *progress) {
    CLEANUP(workspace_close) struct workspace workspace = {0};
    TRY(chunks_list(io_path->snapshot, gpu_memory->regions, gpu_memory->region_count,
                    gpu_memory->window, &gpu_memory->chunks));
    TRY(workspace_open(&workspace));
    return io_path_load(io_path, &workspace, &gpu_memory->chunks, progress);
}

int gpu_memory_export(struct gpu_memory *gpu_memory, struct fd_list *fd_list) {
    for (;
         fd_list->count < CONTROL_FDS_MAX && gpu_memory->exported_count < gpu_memory->region_count;
         fd_list->count++)
        TRY(DRIVER_CALL(cuMemExportToShareableHandle, &fd_list->fds[fd_list->count],
                        gpu_memory->handles[gpu_memory->exported_count++],
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    return 0;
}

void gpu_memory_free(struct gpu_memory *gpu_memory) {
    if (gpu_memory->mapped_bytes)
        (void)driver.cuMemUnmap(gpu_memory->window, gpu_memory->mapped_bytes);
    while (gpu_memory->handle_count)
        (void)driver.cuMemRelease(gpu_memory->handles[--gpu_memory->handle_count]);
    if (gpu_memory->window)
        (void)driver.cuMemAddressFree(gpu_memory->window, gpu_memory->region_bytes);
    chunk_list_free(&gpu_memory->chunks);
    free(gpu_memory->handles);
    free(gpu_memory->regions);
    log_free(&gpu_memory->log);
}
