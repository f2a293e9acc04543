/* Objects that can only be made and destroyed, which is all that the library notes of them. */
#include "tests/driver/context.h"

static CUresult token_create(void **ret_handle) {
    FIND_CONTEXT(context, NULL);
    struct object *token = object_new(KIND_TOKEN, sizeof *token, context, NULL);
    return ANSWER(ret_handle, token->handle);
}

static CUresult token_destroy(void *handle) {
    FIND(object, token, KIND_TOKEN, handle);
    object_destroy(token);
    return CUDA_SUCCESS;
}

static CUresult numbered_token_create(unsigned long long *ret_number) {
    void *handle;
    CHECK(token_create(&handle));
    return ANSWER(ret_number, (uintptr_t)handle);
}

CUresult cuTexObjectCreate(CUtexObject *ret_handle, const CUDA_RESOURCE_DESC *resource,
                           const CUDA_TEXTURE_DESC *sampling, const CUDA_RESOURCE_VIEW_DESC *view) {
    ENTER();
    (void)view;
    REQUIRE(resource && sampling, INVALID_VALUE);
    return numbered_token_create(ret_handle);
}

CUresult cuTexObjectDestroy(CUtexObject handle) {
    ENTER();
    return token_destroy((void *)handle);
}

CUresult cuSurfObjectCreate(CUsurfObject *ret_handle, const CUDA_RESOURCE_DESC *resource) {
    ENTER();
    REQUIRE(resource, INVALID_VALUE);
    return numbered_token_create(ret_handle);
}

CUresult cuSurfObjectDestroy(CUsurfObject handle) {
    ENTER();
    return token_destroy((void *)handle);
}

CUresult cuLinkCreate_v2(unsigned count, CUjit_option *options, void **values,
                         CUlinkState *ret_handle) {
    ENTER();
    REQUIRE(!count || (options && values), INVALID_VALUE);
    return token_create((void **)ret_handle);
}

CUresult cuLinkDestroy(CUlinkState handle) {
    ENTER();
    return token_destroy(handle);
}

CUresult cuImportExternalMemory(CUexternalMemory *ret_handle,
                                const CUDA_EXTERNAL_MEMORY_HANDLE_DESC *source) {
    ENTER();
    REQUIRE(source, INVALID_VALUE);
    return token_create((void **)ret_handle);
}

CUresult cuDestroyExternalMemory(CUexternalMemory handle) {
    ENTER();
    return token_destroy(handle);
}

CUresult cuImportExternalSemaphore(CUexternalSemaphore *ret_handle,
                                   const CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC *source) {
    ENTER();
    REQUIRE(source, INVALID_VALUE);
    return token_create((void **)ret_handle);
}
