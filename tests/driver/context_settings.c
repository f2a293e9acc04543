/* What can be asked of a context, and set on it. */
#include "tests/driver/context.h"

void context_set_default_settings(struct context *context) {
    static const size_t limits[LIMIT_COUNT] = {
        [CU_LIMIT_STACK_SIZE] = 1024,
        [CU_LIMIT_PRINTF_FIFO_SIZE] = 8650752,
        [CU_LIMIT_MALLOC_HEAP_SIZE] = 8 * MIB,
        [CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT] = 2048,
        [CU_LIMIT_MAX_L2_FETCH_GRANULARITY] = 64,
        [CU_LIMIT_PERSISTING_L2_CACHE_SIZE] = 9830400,
    };
    memcpy(context->limits, limits, sizeof limits);
    context->cache_config = CU_FUNC_CACHE_PREFER_NONE;
    context->shared_config = CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE;
    context->peers = 0;
}

static CUresult get_device(CUdevice *ret_device, CUcontext handle) {
    struct context *context;
    CHECK(context_find_any(handle, &context));
    return ANSWER(ret_device, context->device);
}

CUresult cuCtxGetDevice(CUdevice *ret_device) {
    ENTER();
    return get_device(ret_device, NULL);
}

CUresult cuCtxGetDevice_v2(CUdevice *ret_device, CUcontext handle) {
    ENTER();
    return get_device(ret_device, handle);
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long *ret_id) {
    ENTER();
    FIND_CONTEXT(context, handle);
    return ANSWER(ret_id, context->generation);
}

CUresult cuCtxGetApiVersion(CUcontext handle, unsigned *ret_version) {
    ENTER();
    FIND_CONTEXT(context, handle);
    return ANSWER(ret_version, 3020);
}

CUresult cuCtxGetFlags(unsigned *ret_flags) {
    ENTER_CONTEXT(context);
    return ANSWER(ret_flags, context->flags | (context->is_primary ? CU_CTX_MAP_HOST : 0));
}

CUresult cuCtxSetFlags(unsigned flags) {
    ENTER_CONTEXT(context);
    REQUIRE(!(flags & ~(unsigned)CU_CTX_FLAGS_MASK), INVALID_VALUE);
    context->flags = flags;
    return CUDA_SUCCESS;
}

static bool is_settable(CUlimit limit) {
    return limit < LIMIT_COUNT && limit != CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH;
}

CUresult cuCtxGetLimit(size_t *ret_value, CUlimit limit) {
    ENTER_CONTEXT(context);
    if (limit == CU_LIMIT_SHMEM_SIZE)
        return ANSWER(ret_value, SHARED_BYTES_MAX);
    if (limit == CU_LIMIT_CIG_ENABLED)
        return ANSWER(ret_value, 0);
    REQUIRE(is_settable(limit), UNSUPPORTED_LIMIT);
    return ANSWER(ret_value, context->limits[limit]);
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    ENTER_CONTEXT(context);
    REQUIRE(is_settable(limit), UNSUPPORTED_LIMIT);
    context->limits[limit] = value;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCacheConfig(CUfunc_cache *ret_config) {
    ENTER_CONTEXT(context);
    return ANSWER(ret_config, context->cache_config);
}

CUresult cuCtxSetCacheConfig(CUfunc_cache config) {
    ENTER_CONTEXT(context);
    REQUIRE(config <= CU_FUNC_CACHE_PREFER_EQUAL, INVALID_VALUE);
    context->cache_config = config;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetSharedMemConfig(CUsharedconfig *ret_config) {
    ENTER_CONTEXT(context);
    return ANSWER(ret_config, context->shared_config);
}

CUresult cuCtxSetSharedMemConfig(CUsharedconfig config) {
    ENTER_CONTEXT(context);
    REQUIRE(config <= CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE, INVALID_VALUE);
    context->shared_config = config;
    return CUDA_SUCCESS;
}

static CUresult set_peer_access(CUcontext handle, bool enable) {
    FIND_CONTEXT(context, NULL);
    REQUIRE(handle, INVALID_CONTEXT);
    FIND_CONTEXT(peer, handle);
    REQUIRE(peer->device != context->device, PEER_ACCESS_UNSUPPORTED);
    unsigned bit = 1U << peer->device;
    if (enable)
        REQUIRE(!(context->peers & bit), PEER_ACCESS_ALREADY_ENABLED);
    else
        REQUIRE(context->peers & bit, PEER_ACCESS_NOT_ENABLED);
    context->peers ^= bit;
    context->peer_contexts[peer->device] = peer;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, INVALID_VALUE);
    return set_peer_access(peer, true);
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    ENTER();
    return set_peer_access(peer, false);
}
