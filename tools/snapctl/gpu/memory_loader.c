#include "tools/snapctl/gpu/memory_loader.h"

#include "tools/snapctl/base/output.h"

static int compare_addresses(const void *a, const void *b) {
    uint64_t first = (*(const struct record *const *)a)->handle;
    uint64_t second = (*(const struct record *const *)b)->handle;
    return (first > second) - (first < second);
}

int gpu_memory_read(struct gpu_memory *memory, struct snapshot *snapshot, const struct blob *log,
                    const struct share *share) {
    memory->device = share->device;
    TRY(log_read_blob(snapshot, log, &memory->log));
    memory->regions = allocate(memory->log.count, sizeof *memory->regions);
    for (size_t i = 0; i < memory->log.count; i++) {
        const struct record *record = &memory->log.records[i];
        if (record->type == RECORD_REGION && record->memory.device == share->known_as) {
            memory->regions[memory->region_count++] = record;
            memory->region_bytes += record->memory.size;
        }
    }
    qsort(memory->regions, memory->region_count, sizeof *memory->regions, compare_addresses);
    memory->context_bytes = share->needed_bytes - MIN(share->needed_bytes, memory->region_bytes);
    return 0;
}

int gpu_memory_allocate(struct gpu_memory *memory) {
    memory->handles = allocate(memory->region_count, sizeof *memory->handles);
    for (size_t i = 0; i < memory->region_count; i++) {
        uint64_t size = memory->regions[i]->memory.size;
        TRY(driver_check(driver_create_memory(memory->device, size, &memory->handles[i]),
                         "cuMemCreate"));
        memory->handle_count++;
    }
    return 0;
}

static int map_window(struct gpu_memory *memory) {
    CUdevice device = memory->device;
    TRY(DRIVER_CALL(cuMemAddressReserve, &memory->window, memory->region_bytes, 0, 0, 0));
    for (size_t i = 0; i < memory->region_count; i++) {
        uint64_t size = memory->regions[i]->memory.size;
        TRY(DRIVER_CALL(cuMemMap, memory->window + memory->mapped_bytes, size, 0,
                        memory->handles[i], 0));
        memory->mapped_bytes += size;
    }
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return DRIVER_CALL(cuMemSetAccess, memory->window, memory->region_bytes, &access, 1);
}

int gpu_memory_load(struct gpu_memory *memory, struct workspace *workspace, struct io_path *io_path,
                    struct progress *progress) {
    TRY(map_window(memory));
    TRY(chunks_list(io_path->snapshot, memory->regions, memory->region_count, memory->window, true,
                    &memory->chunks));
    return io_path_load(io_path, workspace, &memory->chunks, progress);
}

int gpu_memory_export(struct gpu_memory *memory, struct fd_list *fd_list) {
    for (; fd_list->count < CONTROL_FDS_MAX && memory->exported_count < memory->region_count;
         fd_list->count++)
        TRY(DRIVER_CALL(cuMemExportToShareableHandle, &fd_list->fds[fd_list->count],
                        memory->handles[memory->exported_count++],
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    return 0;
}

void gpu_memory_free(struct gpu_memory *memory) {
    if (memory->mapped_bytes)
        (void)driver.cuMemUnmap(memory->window, memory->mapped_bytes);
    while (memory->handle_count)
        (void)driver.cuMemRelease(memory->handles[--memory->handle_count]);
    if (memory->window)
        (void)driver.cuMemAddressFree(memory->window, memory->region_bytes);
    chunk_list_free(&memory->chunks);
    free(memory->handles);
    free(memory->regions);
    log_free(&memory->log);
}
