/* Blocks, pinned memory, streams, events and mappings. */
#include "moves.h"

#define GRANULE (2 * MIB)

static const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static CUfunction mix;
static CUdeviceptr window;

static struct place {
    CUdeviceptr block;
    size_t size;
    void *pinned;
    CUstream stream;
    CUevent event;
    CUmemGenericAllocationHandle handle;
    bool mapped;
} places[PLACES];

/* Never a multiple of the driver's alignment, so the byte past its end is no other block's. */
static void toggle_block(struct place *place) {
    static const size_t sizes[] = {0, 4, 260, 70004, GRANULE - 4, GRANULE + 4, 3 * GRANULE + 100};
    if (place->block) {
        (void)TRIED(cuMemFree(place->block + 1));
        (void)TRIED(below(2) ? cuMemFree(place->block) : cuMemFreeAsync(place->block, NULL));
        place->block = 0;
    } else if (TRIED(cuMemAlloc(&place->block, place->size = sizes[below(COUNT_OF(sizes))]))) {
        SAY(place->block % 256);
        CHECK(cuMemsetD8(place->block, (uint8_t)moves_made, place->size));
    }
}

/* One in four reaches a byte too far. */
static size_t reach(const struct place *place, size_t offset) {
    return below(4) ? below(place->size - offset + 1) : place->size - offset + 1;
}

static void write_block(struct place *place) {
    const struct place *other = &places[below(PLACES)];
    if (!place->block)
        return;
    size_t offset = below(place->size), size = reach(place, offset);
    if (other->block && other != place && below(2))
        (void)TRIED(cuMemcpyDtoD(place->block + offset, other->block, MIN(size, other->size)));
    else if (below(2))
        (void)TRIED(
            cuMemsetD8Async(place->block + offset, (uint8_t)moves_made, size, place->stream));
    else
        launch_over(mix, place->stream, place->block, place->size, moves_made);
    CHECK(cuCtxSynchronize());
    SAY(digest_device(place->block, place->size));
}

static void ask_of_block(struct place *place) {
    static const CUpointer_attribute plain[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_HOST_POINTER,   CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
    };
    if (!place->block)
        return;
    CUdeviceptr inside = place->block + below(place->size), start = 0;
    uint64_t answer = 0;
    CUcontext owner = NULL;
    CUmemGenericAllocationHandle handle;
    size_t size = 0;
    unsigned flags;
    if (TRIED(cuPointerGetAttribute(&answer, plain[below(COUNT_OF(plain))], inside)))
        SAY(answer);
    if (TRIED(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, inside)))
        SAY(owner == context);
    if (TRIED(cuMemGetAddressRange(&start, &size, inside)))
        SAY(start - place->block + size);
    (void)TRIED(cuMemHostGetFlags(&flags, (void *)inside));
    (void)TRIED(cuMemRetainAllocationHandle(&handle, (void *)inside));
}

static void toggle_pinned(struct place *place) {
    unsigned flags = 0, type = 0;
    if (place->pinned) {
        if (TRIED(cuMemHostGetFlags(&flags, place->pinned)))
            SAY(flags & ~(unsigned)CU_MEMHOSTALLOC_PORTABLE); /* which depends on earlier blocks */
        if (TRIED(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                        (uintptr_t)place->pinned)))
            SAY(type);
        (void)TRIED(cuMemFreeHost(place->pinned));
        place->pinned = NULL;
    } else if (!TRIED(
                   cuMemHostAlloc(&place->pinned, 1 + below(100000), below(4) ? below(8) : 64))) {
        place->pinned = NULL;
    }
}

static void toggle_stream(struct place *place) {
    unsigned flags = 0;
    int priority = 0;
    if (!place->stream) {
        if (!TRIED(cuStreamCreateWithPriority(&place->stream, below(3), -(int)below(3))))
            place->stream = NULL;
        return;
    }
    CHECK(cuStreamGetFlags(place->stream, &flags));
    CHECK(cuStreamGetPriority(place->stream, &priority));
    SAY(flags * 100 - priority);
    if (below(2) && TRIED(cuStreamDestroy(place->stream)))
        place->stream = NULL;
}

static void use_event(struct place *place) {
    const struct place *other = &places[below(PLACES)];
    float elapsed;
    if (!place->event && !TRIED(cuEventCreate(&place->event, below(4) ? below(4) : 128)))
        place->event = NULL;
    if (!place->event)
        return;
    if (below(2))
        (void)TRIED(cuEventRecord(place->event, place->stream));
    (void)TRIED(cuEventSynchronize(place->event));
    (void)TRIED(cuEventQuery(place->event));
    if (other->event)
        (void)TRIED(cuEventElapsedTime(&elapsed, other->event, place->event));
    if (!below(4) && TRIED(cuEventDestroy(place->event)))
        place->event = NULL;
}

static void map_place(struct place *place, CUdeviceptr address) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    bool fresh = !place->handle;
    if (fresh && !TRIED(cuMemCreate(&place->handle, GRANULE + !below(4), &properties, 0))) {
        place->handle = 0;
        return;
    }
    CHECK(cuMemMap(address, GRANULE, 0, place->handle, 0));
    (void)TRIED(cuMemMap(address, GRANULE, 0, place->handle, 0));
    CHECK(cuMemSetAccess(address, GRANULE,
                         &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    if (fresh)
        CHECK(cuMemsetD8(address, (uint8_t)moves_made, GRANULE));
    place->mapped = true;
}

static void use_vmm(struct place *place) {
    CUdeviceptr address = window + (size_t)(place - places) * GRANULE;
    CUmemGenericAllocationHandle handle = 0;
    if (!place->mapped) {
        (void)TRIED(cuMemRetainAllocationHandle(&handle, (void *)address));
        map_place(place, address);
        return;
    }
    launch_over(mix, NULL, address, GRANULE, moves_made);
    SAY(digest_device(address, GRANULE));
    if (!place->handle && below(2))
        (void)TRIED(
            cuMemRetainAllocationHandle(&place->handle, (void *)(address + below(GRANULE))));
    else if (place->handle && below(2) && TRIED(cuMemRelease(place->handle)))
        place->handle = 0;
    if (!below(3))
        place->mapped = !TRIED(cuMemUnmap(address, GRANULE));
}

void move_basics(void) {
    static void (*const moves[])(struct place *) = {
        toggle_block,  write_block,   write_block, ask_of_block,
        toggle_pinned, toggle_stream, use_event,   use_vmm,
    };
    if (!mix) {
        mix = function_of(module, "mix");
        CHECK(cuMemAddressReserve(&window, PLACES * GRANULE, 0, 0, 0));
    }
    struct place *place = &places[below(PLACES)];
    moves[below(COUNT_OF(moves))](place);
}
