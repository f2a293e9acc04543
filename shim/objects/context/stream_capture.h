/* Follows stream captures, which any wait on a whole context would spoil. */
#pragma once

#include "shim/objects/object.h"

extern atomic_uint captures_open_count;

static inline bool captures_open(void) {
    return captures_open_count > 0;
}

/* Notes that each open capture may have taken a node for this function or event. */
void captures_use(struct object *used);

/* cuCtxRecordEvent, or CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, harmlessly, if a capture is open. */
CUresult captures_record_context(CUcontext context, CUevent event);

/* What the driver would say to an allocation or a free on this thread now. As there, a refusal
 * invalidates the capture that caused it. */
CUresult captures_check_unsafe_call(void);

void captures_end_stream(struct object *stream);
void captures_end_thread(void);
void captures_end_context(CUcontext context);
