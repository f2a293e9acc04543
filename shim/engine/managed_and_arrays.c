#include "shim/engine/managed_and_arrays.h"

#include "common/base/util.h"
#include "shim/core/blockers.h"

#define WINDOW_BYTES (16 * MIB)

static int add(struct managed_and_arrays *blocks, struct driver_block driver_block) {
    TRY(array_reserve(&blocks->items, &blocks->capacity, blocks->count + 1, sizeof driver_block));
    blocks->items[blocks->count++] = driver_block;
    return 0;
}

static int list_managed(uint64_t address, CUcontext context, void *blocks) {
    struct driver_block driver_block = {{.type = RECORD_MANAGED, .handle = address}, context, NULL};
    TRY(DRIVER_CALL(cuCtxSetCurrent, context));
    TRY(DRIVER_CALL(cuMemGetAddressRange_v2, NULL, &driver_block.record.driver_block.size,
                    address));
    return add(blocks, driver_block);
}

/* 0 for a format that is compressed, packed or in planes. */
static uint64_t channel_bytes(CUarray_format format) {
    switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4;
    default:
        return 0;
    }
}

static int list_level(uint64_t handle, CUarray array, CUcontext context,
                      struct managed_and_arrays *blocks) {
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    TRY(DRIVER_CALL(cuArray3DGetDescriptor_v2, &shape, array));
    uint64_t row_bytes = shape.Width * shape.NumChannels * channel_bytes(shape.Format);
    uint64_t rows = MAX(shape.Height, 1), layers = MAX(shape.Depth, 1);
    if (!row_bytes || shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return fail(OUTCOME_REFUSED, "a snapshot cannot hold a CUDA array that is sparse, or whose "
                                     "format is not plain integers or floats");
    struct record record = {.type = RECORD_ARRAY,
                            .handle = handle,
                            .driver_block = {row_bytes * rows * layers, row_bytes, rows}};
    return add(blocks, (struct driver_block){record, context, array});
}

static int list_array(uint64_t handle, CUcontext context, void *blocks) {
    TRY(DRIVER_CALL(cuCtxSetCurrent, context));
    return list_level(handle, (CUarray)handle, context, blocks);
}

static int list_mipmap(uint64_t handle, CUcontext context, void *blocks) {
    TRY(DRIVER_CALL(cuCtxSetCurrent, context));
    for (unsigned level = 0;; level++) {
        CUarray array = NULL;
        CUresult status = driver.cuMipmappedArrayGetLevel(&array, (CUmipmappedArray)handle, level);
        if (status == CUDA_ERROR_INVALID_VALUE && level > 0)
            return 0;
        TRY(driver_check(status, "cuMipmappedArrayGetLevel"));
        TRY(list_level(handle + level, array, context, blocks));
    }
}

bool managed_or_arrays_exist(void) {
    return blocker_is_live(BLOCKER_MANAGED) || blocker_is_live(BLOCKER_ARRAY) ||
           blocker_is_live(BLOCKER_MIPMAP);
}

int managed_and_arrays_list(struct managed_and_arrays *blocks) {
    TRY(blockers_visit(BLOCKER_MANAGED, list_managed, blocks));
    TRY(blockers_visit(BLOCKER_ARRAY, list_array, blocks));
    return blockers_visit(BLOCKER_MIPMAP, list_mipmap, blocks);
}

void managed_and_arrays_free(struct managed_and_arrays *blocks) {
    free(blocks->items);
}

/* Copies whole rows of one layer, or a part of one row, and gives how many bytes that was. */
static int copy_rows(const struct driver_block *driver_block, uint64_t offset, void *bytes,
                     uint64_t *size, bool to_device) {
    uint64_t row_bytes = driver_block->record.driver_block.row_bytes,
             rows = driver_block->record.driver_block.rows;
    uint64_t x = offset % row_bytes, y = offset / row_bytes % rows, z = offset / row_bytes / rows;
    uint64_t width = MIN(*size, row_bytes - x),
             height = width == row_bytes ? MIN(*size / width, rows - y) : 1;
    CUDA_MEMCPY3D out = {.srcMemoryType = CU_MEMORYTYPE_ARRAY,
                         .srcArray = driver_block->array,
                         .srcXInBytes = x,
                         .srcY = y,
                         .srcZ = z,
                         .dstMemoryType = CU_MEMORYTYPE_HOST,
                         .dstHost = bytes,
                         .dstPitch = width,
                         .dstHeight = height,
                         .WidthInBytes = width,
                         .Height = height,
                         .Depth = 1};
    CUDA_MEMCPY3D in = {.dstMemoryType = CU_MEMORYTYPE_ARRAY,
                        .dstArray = driver_block->array,
                        .dstXInBytes = x,
                        .dstY = y,
                        .dstZ = z,
                        .srcMemoryType = CU_MEMORYTYPE_HOST,
                        .srcHost = bytes,
                        .srcPitch = width,
                        .srcHeight = height,
                        .WidthInBytes = width,
                        .Height = height,
                        .Depth = 1};
    *size = width * height;
    return DRIVER_CALL(cuMemcpy3D_v2, to_device ? &in : &out);
}

/* Copies the window that starts at the offset. */
static int copy_window(const struct driver_block *driver_block, uint64_t offset,
                       unsigned char *window, bool to_device) {
    uint64_t size = MIN(WINDOW_BYTES, driver_block->record.driver_block.size - offset);
    CUdeviceptr address = driver_block->record.handle + offset;
    TRY(DRIVER_CALL(cuCtxSetCurrent, driver_block->context));
    if (!driver_block->array)
        TRY(to_device ? DRIVER_CALL(cuMemcpyHtoD_v2, address, window, size)
                      : DRIVER_CALL(cuMemcpyDtoH_v2, window, address, size));
    for (uint64_t done = 0, piece; driver_block->array && done < size; done += piece) {
        piece = size - done;
        TRY(copy_rows(driver_block, offset + done, window + done, &piece, to_device));
    }
    return DRIVER_CALL(cuCtxSynchronize);
}

static int fetch_chunk(void *window, size_t number, void *buffer) {
    memcpy(buffer, (char *)window + number * CHUNK_SIZE, CHUNK_SIZE);
    return 0;
}

static int save_one(struct store_writer *writer, struct driver_block *driver_block,
                    unsigned char *window) {
    uint64_t size = driver_block->record.driver_block.size;
    AUTO_FREE struct hash *hashes = calloc(chunk_count(size), sizeof *hashes);
    if (!hashes)
        return fail_memory();
    for (uint64_t offset = 0; offset < size; offset += WINDOW_BYTES) {
        uint64_t length = MIN(WINDOW_BYTES, size - offset);
        TRY(copy_window(driver_block, offset, window, false));
        memset(window + length, 0, round_up(length, CHUNK_SIZE) - length);
        TRY(store_writer_add_chunks(writer, fetch_chunk, window, chunk_count(length),
                                    hashes + offset / CHUNK_SIZE));
    }
    return store_writer_add_hashes(writer, hashes, chunk_count(size),
                                   &driver_block->record.content);
}

int managed_and_arrays_save(struct store_writer *writer, struct managed_and_arrays *blocks) {
    AUTO_FREE unsigned char *window = blocks->count ? malloc(WINDOW_BYTES) : NULL;
    for (size_t i = 0; i < blocks->count; i++)
        TRY(window ? save_one(writer, &blocks->items[i], window) : fail_memory());
    return 0;
}

static int read_all(struct snapshot *snapshot, const struct managed_and_arrays *blocks,
                    bool to_device) {
    AUTO_FREE unsigned char *window = blocks->count ? malloc(WINDOW_BYTES) : NULL;
    for (size_t i = 0; i < blocks->count; i++) {
        const struct record *record = &blocks->items[i].record;
        if (!window)
            return fail_memory();
        for (uint64_t offset = 0; offset < record->driver_block.size; offset += WINDOW_BYTES) {
            TRY(snapshot_read(snapshot, &record->content, offset, window,
                              MIN(WINDOW_BYTES, record->driver_block.size - offset)));
            if (to_device)
                TRY(copy_window(&blocks->items[i], offset, window, true));
        }
    }
    return 0;
}

/* Both are in the order in which they were made. */
int managed_and_arrays_match(struct snapshot *snapshot, const struct log *log,
                             struct managed_and_arrays *blocks) {
    size_t count = 0;
    bool same = true;
    for (const struct record *saved = log->records; same && saved < log->records + log->count;
         saved++) {
        if (saved->type != RECORD_MANAGED && saved->type != RECORD_ARRAY)
            continue;
        struct record *live = count < blocks->count ? &blocks->items[count++].record : NULL;
        same = live && live->type == saved->type && live->handle == saved->handle &&
               memcmp(live->words, saved->words, sizeof live->words) == 0;
        if (same)
            live->content = saved->content;
    }
    if (!same || count != blocks->count)
        return fail(OUTCOME_REFUSED,
                    "the process's managed memory and arrays are not the snapshot's");
    return read_all(snapshot, blocks, false);
}

int managed_and_arrays_load(struct snapshot *snapshot, const struct managed_and_arrays *blocks) {
    return read_all(snapshot, blocks, true);
}

static int evict(uint64_t address, CUcontext context, void *unused) {
    const CUmemLocation host = {.type = CU_MEM_LOCATION_TYPE_HOST};
    size_t size = 0;
    (void)unused;
    if (driver.cuCtxSetCurrent(context) == CUDA_SUCCESS &&
        driver.cuMemGetAddressRange_v2(NULL, &size, address) == CUDA_SUCCESS &&
        driver.cuMemPrefetchAsync_v2(address, size, host, 0, NULL) == CUDA_SUCCESS)
        (void)driver.cuStreamSynchronize(NULL);
    return 0;
}

void managed_evict(void) {
    (void)blockers_visit(BLOCKER_MANAGED, evict, NULL);
}
