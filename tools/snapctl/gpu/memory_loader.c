#include "tools/snapctl/gpu/memory_loader.h"

#include "tools/snapctl/base/output.h"

static int compare_addresses(const void *a, const void *b) {
    uint64_t first = (*(const struct record *const *)a)->handle;
    uint64_t second = (*(const struct record *const *)b)->handle;
    return (first > second) - (first < second);
}

int cargo_read(struct cargo *cargo, struct snapshot *snapshot, const struct blob *log,
               const struct share *share) {
    cargo->device = share->device;
    TRY(log_read_blob(snapshot, log, &cargo->log));
    cargo->regions = allocate(cargo->log.count, sizeof *cargo->regions);
    for (size_t i = 0; i < cargo->log.count; i++) {
        const struct record *record = &cargo->log.records[i];
        if (record->type == RECORD_REGION && record->memory.device == share->known_as) {
            cargo->regions[cargo->region_count++] = record;
            cargo->region_bytes += record->memory.size;
        }
    }
    qsort(cargo->regions, cargo->region_count, sizeof *cargo->regions, compare_addresses);
    cargo->context_bytes = share->needed_bytes - MIN(share->needed_bytes, cargo->region_bytes);
    return 0;
}

int cargo_allocate(struct cargo *cargo) {
    CUdevice device = cargo->device;
    if (!cargo->region_count)
        return 0;
    cargo->handles = allocate(cargo->region_count, sizeof *cargo->handles);
    TRY(DRIVER_CALL(cuMemAddressReserve, &cargo->window, cargo->region_bytes, 0, 0, 0));
    for (size_t i = 0; i < cargo->region_count; i++) {
        uint64_t size = cargo->regions[i]->memory.size;
        TRY(driver_check(driver_create_memory(device, size, &cargo->handles[i]), "cuMemCreate"));
        cargo->handle_count++;
        TRY(DRIVER_CALL(cuMemMap, cargo->window + cargo->mapped_bytes, size, 0, cargo->handles[i],
                        0));
        cargo->mapped_bytes += size;
    }
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return DRIVER_CALL(cuMemSetAccess, cargo->window, cargo->region_bytes, &access, 1);
}

static int list_chunks(struct cargo *cargo, struct snapshot *snapshot) {
    TRY(chunk_list_reserve(&cargo->chunks, cargo->region_bytes / CHUNK_SIZE));
    uint64_t address = cargo->window;
    for (size_t i = 0; i < cargo->region_count; i++) {
        TRY(chunks_append(snapshot, &cargo->regions[i]->content, address, &cargo->chunks));
        address += cargo->regions[i]->memory.size;
    }
    return 0;
}

int cargo_load(struct cargo *cargo, struct route *route, struct progress *progress) {
    CLEANUP(workspace_close) struct workspace workspace = {0};
    TRY(list_chunks(cargo, route->snapshot));
    TRY(workspace_open(&workspace));
    return route_load(route, &workspace, &cargo->chunks, progress);
}

int cargo_export(struct cargo *cargo, struct parcel *parcel) {
    for (; parcel->count < CONTROL_FDS_MAX && cargo->exported_count < cargo->region_count;
         parcel->count++)
        TRY(DRIVER_CALL(cuMemExportToShareableHandle, &parcel->fds[parcel->count],
                        cargo->handles[cargo->exported_count++],
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    return 0;
}

void cargo_free(struct cargo *cargo) {
    if (cargo->mapped_bytes)
        (void)driver.cuMemUnmap(cargo->window, cargo->mapped_bytes);
    while (cargo->handle_count)
        (void)driver.cuMemRelease(cargo->handles[--cargo->handle_count]);
    if (cargo->window)
        (void)driver.cuMemAddressFree(cargo->window, cargo->region_bytes);
    chunk_list_free(&cargo->chunks);
    free(cargo->handles);
    free(cargo->regions);
    log_free(&cargo->log);
}
