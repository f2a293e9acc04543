/* Streams and their attributes. */
#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/stream_capture.h"

static CUresult created(CUresult status, CUstream *stream, unsigned flags, int priority) {
    struct object *context = status ? NULL : context_of_new_object("cuStreamCreate");
    if (context) {
        struct object draft = {
            .record = {.type = RECORD_STREAM, .stream = {flags, priority}},
            .real = *stream,
            .owner = context,
        };
        *stream = handle_or(object_add(&draft), *stream);
    }
    return status;
}

CUresult hook_cuStreamCreate(CUstream *phStream, unsigned int Flags) {
    return created(driver.cuStreamCreate(phStream, Flags), phStream, Flags, 0);
}

CUresult hook_cuStreamCreateWithPriority(CUstream *phStream, unsigned int flags, int priority) {
    return created(driver.cuStreamCreateWithPriority(phStream, flags, priority), phStream, flags,
                   priority);
}

CUresult hook_cuStreamDestroy(CUstream hStream) {
    struct object *stream = object_find_typed(hStream, RECORD_STREAM);
    return OBJECT_DESTROY(stream, driver.cuStreamDestroy(to_driver(hStream)));
}

CUresult hook_cuStreamDestroy_v2(CUstream hStream) {
    struct object *stream = object_find_typed(hStream, RECORD_STREAM);
    return OBJECT_DESTROY(stream, driver.cuStreamDestroy_v2(to_driver(hStream)));
}

CUresult hook_cuStreamGetId(CUstream hStream, unsigned long long *streamId) {
    CUresult status = driver.cuStreamGetId(to_driver(hStream), streamId);
    struct object *stream = status ? NULL : object_find_typed(hStream, RECORD_STREAM);
    if (stream)
        object_keep_first_id(stream, streamId);
    return status;
}

static void log_attribute(CUstream handle, CUstreamAttrID key) {
    struct object draft = {
        .record = {.type = RECORD_STREAM_ATTRIBUTE, .stream_attribute.key = key},
        .owner = object_find_typed(handle, RECORD_STREAM),
    };
    CUstreamAttrValue value = {0};
    if (!draft.owner) {
        blocker_note(BLOCKER_UNLOGGED_CALL, "setting an attribute of a default stream");
    } else if (DRIVER_CALL(cuStreamGetAttribute, draft.owner->real, key, &value) < 0) {
        blocker_note(BLOCKER_UNLOGGED_CALL, failure_text());
    } else {
        memcpy(draft.record.stream_attribute.value, &value,
               sizeof draft.record.stream_attribute.value);
        object_set(&draft);
    }
}

CUresult hook_cuStreamSetAttribute(CUstream hStream, CUstreamAttrID attr,
                                   const CUstreamAttrValue *param) {
    CUresult status = driver.cuStreamSetAttribute(to_driver(hStream), attr, param);
    if (status == CUDA_SUCCESS)
        log_attribute(hStream, attr);
    return status;
}

CUresult hook_cuStreamCopyAttributes(CUstream dstStream, CUstream srcStream) {
    static const CUstreamAttrID copied[] = {
        CU_STREAM_ATTRIBUTE_ACCESS_POLICY_WINDOW, CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY,
        CU_STREAM_ATTRIBUTE_PRIORITY, CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
        CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN};
    CUresult status = driver.cuStreamCopyAttributes(to_driver(dstStream), to_driver(srcStream));
    for (size_t i = 0; status == CUDA_SUCCESS && i < COUNT_OF(copied); i++)
        log_attribute(dstStream, copied[i]);
    return status;
}

static int replay_stream(struct object *stream) {
    CUstream real = NULL;
    TRY(DRIVER_CALL(cuStreamCreateWithPriority, &real, stream->record.stream.flags,
                    (int)stream->record.stream.priority));
    return object_set_real(stream, real);
}

/* A fresh stream's own value is not always one that may be set. */
static int replay_attribute(struct object *attribute) {
    const struct record *record = &attribute->record;
    CUstreamAttrID key = record->stream_attribute.key;
    CUstreamAttrValue value = {0};
    TRY(DRIVER_CALL(cuStreamGetAttribute, attribute->owner->real, key, &value));
    if (!memcmp(value.pad, record->stream_attribute.value, sizeof record->stream_attribute.value))
        return 0;
    memcpy(value.pad, record->stream_attribute.value, sizeof record->stream_attribute.value);
    return DRIVER_CALL(cuStreamSetAttribute, attribute->owner->real, key, &value);
}

const struct kind stream_kind = {
    .has_handle = true, .replay = replay_stream, .forget = captures_end_stream};
const struct kind stream_attribute_kind = {.replay = replay_attribute};
