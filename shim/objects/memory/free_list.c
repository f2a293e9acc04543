#include "shim/objects/memory/free_list.h"

#define HASH_NONFATAL_OOM 1
#include <uthash.h>
#include <utlist.h>

#include "common/base/util.h"
#include "shim/objects/memory/suballocator.h"

#define CANDIDATES_MAX 8 /* bounds the queries of one search */

struct free_block {
    struct object *block;
    struct size_class *class;
    struct stream_ref ref;
    CUevent event; /* NULL if it needs none */
    struct free_block *prev, *next, *prev_in_class, *next_in_class;
};

struct size_class {
    uint64_t footprint;
    struct free_block *members;
    UT_hash_handle hh;
};

/* Those that have been taken, for the sake of their events. */
static struct free_block *recycled;

CUresult stream_ref_of(CUstream real, struct stream_ref *ret_ref) {
    ret_ref->stream = real;
    CUresult status = driver.cuStreamGetCtx(real, &ret_ref->context);
    return status ? status : driver.cuStreamGetId(real, &ret_ref->id);
}

static struct size_class *class_of(const struct free_list *list, uint64_t footprint) {
    struct size_class *class = NULL;
    HASH_FIND(hh, list->classes, &footprint, sizeof footprint, class);
    return class;
}

static struct size_class *new_class(struct free_list *list, uint64_t footprint) {
    struct size_class *class = calloc(1, sizeof *class);
    if (!class)
        return NULL;
    class->footprint = footprint;
    HASH_ADD(hh, list->classes, footprint, sizeof footprint, class);
    if (!class->hh.tbl)
        free(TAKE(class));
    return class;
}

static void discard(struct free_block *entry) {
    if (entry->event)
        (void)driver.cuEventDestroy_v2(entry->event);
    free(entry);
}

static CUresult mark(struct free_block *entry) {
    CUcontext popped;
    CUresult status = entry->event ? CUDA_SUCCESS : driver.cuCtxPushCurrent_v2(entry->ref.context);
    if (!entry->event && status == CUDA_SUCCESS) {
        status = driver.cuEventCreate(&entry->event, CU_EVENT_DISABLE_TIMING);
        (void)driver.cuCtxPopCurrent_v2(&popped);
    }
    return status ? status : driver.cuEventRecord(entry->event, entry->ref.stream);
}

CUresult free_list_add(struct free_list *list, struct object *block, const struct stream_ref *ref) {
    struct free_block *entry = ref ? recycled : NULL;
    while (entry && entry->ref.context != ref->context)
        entry = entry->next;
    if (entry)
        DL_DELETE(recycled, entry);
    else if (!(entry = calloc(1, sizeof *entry)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    entry->block = block;
    entry->ref = ref ? *ref : (struct stream_ref){0};

    uint64_t footprint = suballocator_footprint(block->record.memory.size);
    CUresult status = ref ? mark(entry) : CUDA_SUCCESS;
    entry->class = class_of(list, footprint);
    if (status == CUDA_SUCCESS && !entry->class && !(entry->class = new_class(list, footprint)))
        status = CUDA_ERROR_OUT_OF_MEMORY;
    if (status != CUDA_SUCCESS) {
        discard(entry);
        return status;
    }
    DL_APPEND(list->by_age, entry);
    DL_APPEND2(entry->class->members, entry, prev_in_class, next_in_class);
    list->bytes += footprint;
    return CUDA_SUCCESS;
}

static struct object *take_block(struct free_list *list, struct free_block *entry) {
    struct size_class *class = entry->class;
    struct object *block = entry->block;
    list->bytes -= class->footprint;
    DL_DELETE(list->by_age, entry);
    DL_DELETE2(class->members, entry, prev_in_class, next_in_class);
    if (!class->members) {
        HASH_DEL(list->classes, class);
        free(class);
    }
    if (entry->event)
        DL_PREPEND(recycled, entry);
    else
        free(entry);
    return block;
}

/* A context that has faulted runs nothing more. */
static bool is_idle(const struct free_block *entry) {
    return !entry->event || driver.cuEventQuery(entry->event) != CUDA_ERROR_NOT_READY;
}

struct object *free_list_take(struct free_list *list, uint64_t size, const struct stream_ref *ref) {
    struct size_class *class = class_of(list, suballocator_footprint(size));
    if (!class)
        return NULL;
    struct free_block *newest = class->members->prev_in_class;
    if (newest->ref.context == ref->context && newest->ref.id == ref->id)
        return take_block(list, newest);
    struct free_block *entry = class->members;
    for (int i = 0; entry && i < CANDIDATES_MAX; i++, entry = entry->next_in_class)
        if ((entry->ref.context == ref->context && entry->ref.id == ref->id) || is_idle(entry))
            return take_block(list, entry);
    return NULL;
}

void free_list_trim(struct free_list *list, uint64_t keep) {
    for (struct free_block *entry = list->by_age, *next; entry && list->bytes > keep;
         entry = next) {
        next = entry->next;
        if (is_idle(entry))
            object_remove(take_block(list, entry));
    }
}

void free_list_end_context(struct free_list *list, CUcontext real) {
    for (struct free_block *entry = list->by_age; entry; entry = entry->next) {
        if (entry->ref.context == real) {
            entry->event = NULL;
            entry->ref = (struct stream_ref){0};
        }
    }
}

void free_list_drop_events(CUcontext ended) {
    for (struct free_block *entry = recycled, *next; entry; entry = next) {
        next = entry->next;
        if (ended && entry->ref.context != ended)
            continue;
        DL_DELETE(recycled, entry);
        if (ended)
            entry->event = NULL;
        discard(entry);
    }
}
