#include "shim/objects/memory/free_list.h"

#define HASH_NONFATAL_OOM 1
#include <uthash.h>
#include <utlist.h>

#include "common/base/util.h"
#include "shim/objects/memory/placement.h"

#define CANDIDATES_MAX 8 /* bounds the queries of one search */

struct free_block {
    struct object *block;
    struct size_class *class;
    struct lane lane;
    CUevent event; /* NULL if it needs none */
    struct free_block *prev, *next, *prev_in_class, *next_in_class;
};

struct size_class {
    uint64_t footprint;
    struct free_block *members;
    UT_hash_handle hh;
};

/* Those that have been taken, for the sake of their events. */
static struct free_block *used_up;

CUresult lane_of(CUstream real, struct lane *ret_lane) {
    ret_lane->stream = real;
    CUresult status = driver.cuStreamGetCtx(real, &ret_lane->context);
    return status ? status : driver.cuStreamGetId(real, &ret_lane->id);
}

static struct size_class *class_of(const struct free_list *free_list, uint64_t footprint) {
    struct size_class *class = NULL;
    HASH_FIND(hh, free_list->classes, &footprint, sizeof footprint, class);
    return class;
}

static struct size_class *new_class(struct free_list *free_list, uint64_t footprint) {
    struct size_class *class = calloc(1, sizeof *class);
    if (!class)
        return NULL;
    class->footprint = footprint;
    HASH_ADD(hh, free_list->classes, footprint, sizeof footprint, class);
    if (!class->hh.tbl)
        free(TAKE(class));
    return class;
}

static void discard(struct free_block *free_block) {
    if (free_block->event)
        (void)driver.cuEventDestroy_v2(free_block->event);
    free(free_block);
}

static CUresult mark(struct free_block *free_block) {
    CUcontext popped;
    CUresult status =
        free_block->event ? CUDA_SUCCESS : driver.cuCtxPushCurrent_v2(free_block->lane.context);
    if (!free_block->event && status == CUDA_SUCCESS) {
        status = driver.cuEventCreate(&free_block->event, CU_EVENT_DISABLE_TIMING);
        (void)driver.cuCtxPopCurrent_v2(&popped);
    }
    return status ? status : driver.cuEventRecord(free_block->event, free_block->lane.stream);
}

CUresult free_list_add(struct free_list *free_list, struct object *block, const struct lane *lane) {
    struct free_block *free_block = lane ? used_up : NULL;
    while (free_block && free_block->lane.context != lane->context)
        free_block = free_block->next;
    if (free_block)
        DL_DELETE(used_up, free_block);
    else if (!(free_block = calloc(1, sizeof *free_block)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    free_block->block = block;
    free_block->lane = lane ? *lane : (struct lane){0};

    uint64_t footprint = placement_footprint(block->record.memory.size);
    CUresult status = lane ? mark(free_block) : CUDA_SUCCESS;
    free_block->class = class_of(free_list, footprint);
    if (status == CUDA_SUCCESS && !free_block->class &&
        !(free_block->class = new_class(free_list, footprint)))
        status = CUDA_ERROR_OUT_OF_MEMORY;
    if (status != CUDA_SUCCESS) {
        discard(free_block);
        return status;
    }
    DL_APPEND(free_list->by_age, free_block);
    DL_APPEND2(free_block->class->members, free_block, prev_in_class, next_in_class);
    free_list->bytes += footprint;
    return CUDA_SUCCESS;
}

static struct object *use_up(struct free_list *free_list, struct free_block *free_block) {
    struct size_class *class = free_block->class;
    struct object *block = free_block->block;
    free_list->bytes -= class->footprint;
    DL_DELETE(free_list->by_age, free_block);
    DL_DELETE2(class->members, free_block, prev_in_class, next_in_class);
    if (!class->members) {
        HASH_DEL(free_list->classes, class);
        free(class);
    }
    if (free_block->event)
        DL_PREPEND(used_up, free_block);
    else
        free(free_block);
    return block;
}

/* A context that has faulted runs nothing more. */
static bool is_idle(const struct free_block *free_block) {
    return !free_block->event || driver.cuEventQuery(free_block->event) != CUDA_ERROR_NOT_READY;
}

struct object *free_list_take(struct free_list *free_list, uint64_t size, const struct lane *lane) {
    struct size_class *class = class_of(free_list, placement_footprint(size));
    if (!class)
        return NULL;
    struct free_block *newest = class->members->prev_in_class;
    if (newest->lane.context == lane->context && newest->lane.id == lane->id)
        return use_up(free_list, newest);
    struct free_block *free_block = class->members;
    for (int i = 0; free_block && i < CANDIDATES_MAX; i++, free_block = free_block->next_in_class)
        if ((free_block->lane.context == lane->context && free_block->lane.id == lane->id) ||
            is_idle(free_block))
            return use_up(free_list, free_block);
    return NULL;
}

void free_list_trim(struct free_list *free_list, uint64_t keep) {
    for (struct free_block *free_block = free_list->by_age, *next;
         free_block && free_list->bytes > keep; free_block = next) {
        next = free_block->next;
        if (is_idle(free_block))
            object_remove(use_up(free_list, free_block));
    }
}

void free_list_end_context(struct free_list *free_list, CUcontext real) {
    for (struct free_block *free_block = free_list->by_age; free_block;
         free_block = free_block->next) {
        if (free_block->lane.context == real) {
            free_block->event = NULL;
            free_block->lane = (struct lane){0};
        }
    }
}

void free_list_drop_events(CUcontext ended) {
    for (struct free_block *free_block = used_up, *next; free_block; free_block = next) {
        next = free_block->next;
        if (ended && free_block->lane.context != ended)
            continue;
        DL_DELETE(used_up, free_block);
        if (ended)
            free_block->event = NULL;
        discard(free_block);
    }
}
