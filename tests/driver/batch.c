/* Stream memory operations: writing a word, and waiting for one. */
#include "tests/driver/capture.h"
#include "tests/driver/region.h"

#define OPERATION(name) CU_STREAM_MEM_OP_##name
#define BATCH_MAX 255
#define POLL_NS 100000

struct batch {
    size_t count;
    CUstreamBatchMemOpParams steps[];
};

static bool is_write(const CUstreamBatchMemOpParams *step) {
    return step->operation == OPERATION(WRITE_VALUE_32) ||
           step->operation == OPERATION(WRITE_VALUE_64);
}

/* 0 for a barrier or a flush, which have nothing to do here. */
static size_t word_size(const CUstreamBatchMemOpParams *step) {
    if (step->operation == OPERATION(WAIT_VALUE_32) || step->operation == OPERATION(WRITE_VALUE_32))
        return sizeof(uint32_t);
    return is_write(step) || step->operation == OPERATION(WAIT_VALUE_64) ? sizeof(uint64_t) : 0;
}

/* Both values are in the high bits, so that either size wraps around alike. */
static bool satisfies(uint64_t word, uint64_t value, uint64_t all_ones, unsigned flags) {
    switch (flags & ~(unsigned)CU_STREAM_WAIT_VALUE_FLUSH) {
    case CU_STREAM_WAIT_VALUE_GEQ:
        return (int64_t)(word - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ:
        return word == value;
    case CU_STREAM_WAIT_VALUE_AND:
        return word & value;
    default:
        return (word | value) != all_ones;
    }
}

static CUresult await_word(const CUstreamBatchMemOpParams *step, const struct context *context) {
    bool is_wide = word_size(step) == sizeof(uint64_t);
    unsigned shift = is_wide ? 0 : 32;
    uint64_t value = is_wide ? step->waitValue.value64 : step->waitValue.value;
    for (; !context->error; sleep_ns(POLL_NS)) {
        int low, high = 0;
        CHECK(device_poll(NULL, step->waitValue.address, &low));
        if (is_wide)
            CHECK(device_poll(NULL, step->waitValue.address + sizeof low, &high));
        uint64_t word = (uint64_t)high << 32 | (uint32_t)low;
        if (satisfies(word << shift, value << shift, UINT64_MAX << shift, step->waitValue.flags))
            break;
    }
    return CUDA_SUCCESS;
}

static CUresult run_batch(const void *payload, struct context *context) {
    const struct batch *batch = payload;
    for (size_t i = 0; i < batch->count && !context->error; i++) {
        const CUstreamBatchMemOpParams *step = &batch->steps[i];
        if (is_write(step))
            CHECK(device_write(NULL, step->writeValue.address, &step->writeValue.value64,
                               word_size(step)));
        else if (word_size(step))
            CHECK(await_word(step, context));
    }
    return CUDA_SUCCESS;
}

CUresult batch_prepare(struct operation *operation) {
    CUDA_BATCH_MEM_OP_NODE_PARAMS_v2 *params = &operation->params.memOp;
    REQUIRE(params->paramArray && params->count && params->count <= BATCH_MAX && !params->flags,
            INVALID_VALUE);
    for (size_t i = 0; i < params->count; i++) {
        const CUstreamBatchMemOpParams *step = &params->paramArray[i];
        size_t size = word_size(step);
        REQUIRE(step->operation && step->operation <= OPERATION(BARRIER), INVALID_VALUE);
        REQUIRE(!size || (step->writeValue.address % size == 0 &&
                          region_covers(step->writeValue.address, size, is_write(step))),
                INVALID_VALUE);
    }
    size_t size = operation->storage_size = params->count * sizeof *params->paramArray;
    params->paramArray = operation->storage = duplicate(params->paramArray, size);

    AUTO_FREE struct batch *batch = allocate(sizeof *batch + size);
    batch->count = params->count;
    memcpy(batch->steps, params->paramArray, size);
    operation->work = work_new(run_batch, batch, sizeof *batch + size);
    return CUDA_SUCCESS;
}

static CUresult submit_batch(CUstream handle, unsigned count, CUstreamBatchMemOpParams *steps,
                             unsigned flags) {
    FIND_STREAM(stream, handle);
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {stream->object.context->object.handle, count, steps,
                                           flags};
    return stream_submit_operation(stream, params_of_batch(&batch));
}

static CUresult submit_step(CUstream stream, CUstreamBatchMemOpType type, CUdeviceptr address,
                            uint64_t value, unsigned flags) {
    CUstreamBatchMemOpParams step = {
        .writeValue = {.operation = type, .address = address, .value64 = value, .flags = flags}};
    return submit_batch(stream, 1, &step, 0);
}

CUresult cuStreamBatchMemOp_v2(CUstream stream, unsigned count, CUstreamBatchMemOpParams *steps,
                               unsigned flags) {
    ENTER();
    return submit_batch(stream, count, steps, flags);
}

CUresult cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value,
                                 unsigned flags) {
    ENTER();
    return submit_step(stream, OPERATION(WRITE_VALUE_32), address, value, flags);
}

CUresult cuStreamWriteValue64_v2(CUstream stream, CUdeviceptr address, cuuint64_t value,
                                 unsigned flags) {
    ENTER();
    return submit_step(stream, OPERATION(WRITE_VALUE_64), address, value, flags);
}

CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value,
                                unsigned flags) {
    ENTER();
    return submit_step(stream, OPERATION(WAIT_VALUE_32), address, value, flags);
}

CUresult cuStreamWaitValue64_v2(CUstream stream, CUdeviceptr address, cuuint64_t value,
                                unsigned flags) {
    ENTER();
    return submit_step(stream, OPERATION(WAIT_VALUE_64), address, value, flags);
}
