/* The host may hold a global's address from before a replay. This finds it in what the host sends
 * to the device. The old range has guard pages, so a word that points into it can mean nothing
 * else. */
#include "common/base/util.h"
#include "shim/core/blockers.h"
#include "shim/core/gate.h"
#include "shim/objects/code/function.h"
#include "shim/objects/context/stream_capture.h"
#include "shim/objects/memory/allocation.h"
#include "shim/objects/translate_arguments.h"

/* A larger upload is bulk data: reading it is slow, and a word of it could match by chance. */
#define SEARCHED_MAX 65536

/* Returns `bytes`, or a copy with the addresses replaced. */
static void *relocated(struct scratch *scratch, const void *bytes, size_t size) {
    unsigned char *copy = NULL;
    for (size_t at = aliases_search(bytes, 0, size); at < size;
         at = aliases_search(bytes, at + sizeof(uint64_t), size)) {
        if (!copy)
            copy = scratch_copy(scratch, bytes, size);
        if (!copy)
            break;
        uint64_t word;
        memcpy(&word, copy + at, sizeof word);
        word = to_driver_address(word);
        memcpy(copy + at, &word, sizeof word);
    }
    return copy ? copy : (void *)bytes;
}

/* Returns the list, or a copy of it, with one item replaced. */
static void **with_item(struct scratch *scratch, void **list, size_t count, size_t index,
                        void *item) {
    if (list[index] == item)
        return list;
    void **copy = scratch_copy(scratch, list, count * sizeof *list);
    if (!copy)
        return list;
    copy[index] = item;
    return copy;
}

/* `extra` is keys and values in turn, and may name one buffer that holds all the parameters. */
static void **relocated_extra(struct scratch *scratch, void **extra) {
    size_t end = 0, buffer = 0;
    const size_t *size = NULL;
    for (; extra[end] != CU_LAUNCH_PARAM_END; end += 2) {
        if (extra[end] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            buffer = end + 1;
        else if (extra[end] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            size = extra[end + 1];
        else
            return extra;
    }
    if (!buffer || !extra[buffer] || !size)
        return extra;
    return with_item(scratch, extra, end + 1, buffer, relocated(scratch, extra[buffer], *size));
}

static HOT void relocate_parameters(struct scratch *scratch, struct object *function,
                                    void ***parameters, void ***extra) {
    if (extra && *extra)
        *extra = relocated_extra(scratch, *extra);
    const struct parameter_sizes *layout =
        function && *parameters ? function_parameter_sizes(function) : NULL;
    for (size_t i = 0; layout && i < layout->count; i++) {
        void *value = (*parameters)[i];
        size_t size = layout->sizes[i];
        if (value && aliases_search(value, 0, size) < size)
            *parameters =
                with_item(scratch, *parameters, layout->count, i, relocated(scratch, value, size));
    }
}

void to_driver_parameters(struct scratch *scratch, CUfunction function, void ***parameters,
                          void ***extra) {
    if (aliases_exist())
        relocate_parameters(scratch, object_find(function), parameters, extra);
}

HOT CUfunction to_driver_launch(struct scratch *scratch, CUfunction function, void ***parameters,
                                void ***extra) {
    gate_count_launch();
    struct object *object = object_find(function);
    if (captures_open())
        captures_use(object);
    if (aliases_exist())
        relocate_parameters(scratch, object, parameters, extra);
    if (object)
        return objects_translated ? object->real : function; /* saves a cache miss */
    const char *name = NULL;
    if (function && driver.cuFuncGetName && driver.cuFuncGetName(&name, function) == CUDA_SUCCESS)
        blocker_note(BLOCKER_UNSEEN_OBJECT, name);
    return function;
}

const void *to_driver_upload(struct scratch *scratch, CUdeviceptr to, const void *bytes,
                             size_t size, CUstream stream) {
    /* A captured copy reads its source at each launch of the graph. */
    if (!aliases_exist() || !bytes || size < sizeof(uint64_t) || size > SEARCHED_MAX ||
        captures_open() || arena_holds((uintptr_t)bytes) || allocation_overrun(to, size))
        return bytes;
    CUmemorytype type = 0;
    CUresult status = driver.cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                                   to_driver_address((uintptr_t)bytes));
    bool pageable = status == CUDA_ERROR_INVALID_VALUE;
    if (pageable)
        return relocated(scratch, bytes, size);
    /* Work that is queued before the copy may yet write to a pinned source. */
    if (type != CU_MEMORYTYPE_HOST || aliases_search(bytes, 0, size) == size ||
        driver.cuStreamSynchronize(to_driver(stream)))
        return bytes;
    return relocated(scratch, bytes, size);
}

void *to_driver_addresses(struct scratch *scratch, void *bytes, size_t size) {
    return aliases_exist() && bytes ? relocated(scratch, bytes, size) : bytes;
}
