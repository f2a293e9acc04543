#include "shim/objects/memory/free_list.h"

#define HASH_NONFATAL_OOM 1
#include <uthash.h>
#include <utlist.h>

#include "common/base/util.h"
#include "shim/objects/memory/placement.h"

#define CANDIDATES_MAX 8 /* bounds the queries of one search */

struct spare {
    struct object *block;
    struct size_class *class;
    struct lane lane;
    CUevent event; /* NULL if it needs none */
    struct spare *prev, *next, *prev_in_class, *next_in_class;
};

struct size_class {
    uint64_t footprint;
    struct spare *members;
    UT_hash_handle hh;
};

/* Those that have been taken, for the sake of their events. */
static struct spare *used_up;

CUresult lane_of(CUstream real, struct lane *ret_lane) {
    ret_lane->stream = real;
    CUresult status = driver.cuStreamGetCtx(real, &ret_lane->context);
    return status ? status : driver.cuStreamGetId(real, &ret_lane->id);
}

static struct size_class *class_of(const struct spares *spares, uint64_t footprint) {
    struct size_class *class = NULL;
    HASH_FIND(hh, spares->classes, &footprint, sizeof footprint, class);
    return class;
}

static struct size_class *new_class(struct spares *spares, uint64_t footprint) {
    struct size_class *class = calloc(1, sizeof *class);
    if (!class)
        return NULL;
    class->footprint = footprint;
    HASH_ADD(hh, spares->classes, footprint, sizeof footprint, class);
    if (!class->hh.tbl)
        free(TAKE(class));
    return class;
}

static void discard(struct spare *spare) {
    if (spare->event)
        (void)driver.cuEventDestroy_v2(spare->event);
    free(spare);
}

static CUresult mark(struct spare *spare) {
    CUcontext popped;
    CUresult status = spare->event ? CUDA_SUCCESS : driver.cuCtxPushCurrent_v2(spare->lane.context);
    if (!spare->event && status == CUDA_SUCCESS) {
        status = driver.cuEventCreate(&spare->event, CU_EVENT_DISABLE_TIMING);
        (void)driver.cuCtxPopCurrent_v2(&popped);
    }
    return status ? status : driver.cuEventRecord(spare->event, spare->lane.stream);
}

CUresult spares_add(struct spares *spares, struct object *block, const struct lane *lane) {
    struct spare *spare = lane ? used_up : NULL;
    while (spare && spare->lane.context != lane->context)
        spare = spare->next;
    if (spare)
        DL_DELETE(used_up, spare);
    else if (!(spare = calloc(1, sizeof *spare)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    spare->block = block;
    spare->lane = lane ? *lane : (struct lane){0};

    uint64_t footprint = placement_footprint(block->record.memory.size);
    CUresult status = lane ? mark(spare) : CUDA_SUCCESS;
    spare->class = class_of(spares, footprint);
    if (status == CUDA_SUCCESS && !spare->class && !(spare->class = new_class(spares, footprint)))
        status = CUDA_ERROR_OUT_OF_MEMORY;
    if (status != CUDA_SUCCESS) {
        discard(spare);
        return status;
    }
    DL_APPEND(spares->by_age, spare);
    DL_APPEND2(spare->class->members, spare, prev_in_class, next_in_class);
    spares->bytes += footprint;
    return CUDA_SUCCESS;
}

static struct object *use_up(struct spares *spares, struct spare *spare) {
    struct size_class *class = spare->class;
    struct object *block = spare->block;
    spares->bytes -= class->footprint;
    DL_DELETE(spares->by_age, spare);
    DL_DELETE2(class->members, spare, prev_in_class, next_in_class);
    if (!class->members) {
        HASH_DEL(spares->classes, class);
        free(class);
    }
    if (spare->event)
        DL_PREPEND(used_up, spare);
    else
        free(spare);
    return block;
}

/* A context that has faulted runs nothing more. */
static bool is_idle(const struct spare *spare) {
    return !spare->event || driver.cuEventQuery(spare->event) != CUDA_ERROR_NOT_READY;
}

struct object *spares_take(struct spares *spares, uint64_t size, const struct lane *lane) {
    struct size_class *class = class_of(spares, placement_footprint(size));
    if (!class)
        return NULL;
    struct spare *newest = class->members->prev_in_class;
    if (newest->lane.context == lane->context && newest->lane.id == lane->id)
        return use_up(spares, newest);
    struct spare *spare = class->members;
    for (int i = 0; spare && i < CANDIDATES_MAX; i++, spare = spare->next_in_class)
        if ((spare->lane.context == lane->context && spare->lane.id == lane->id) || is_idle(spare))
            return use_up(spares, spare);
    return NULL;
}

void spares_trim(struct spares *spares, uint64_t keep) {
    for (struct spare *spare = spares->by_age, *next; spare && spares->bytes > keep; spare = next) {
        next = spare->next;
        if (is_idle(spare))
            object_remove(use_up(spares, spare));
    }
}

void spares_end_context(struct spares *spares, CUcontext real) {
    for (struct spare *spare = spares->by_age; spare; spare = spare->next) {
        if (spare->lane.context == real) {
            spare->event = NULL;
            spare->lane = (struct lane){0};
        }
    }
}

void spares_drop_events(CUcontext ended) {
    for (struct spare *spare = used_up, *next; spare; spare = next) {
        next = spare->next;
        if (ended && spare->lane.context != ended)
            continue;
        DL_DELETE(used_up, spare);
        if (ended)
            spare->event = NULL;
        discard(spare);
    }
}
