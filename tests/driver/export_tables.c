/* The private tables of cuGetExportTable. */
#include "tests/driver/module.h"
#include "tests/driver/stream.h"

typedef void storage_destructor(CUcontext context, void *key, void *value);

struct stored_value {
    void *key, *value;
    storage_destructor *destructor;
    struct stored_value *next;
};

static struct stored_value *find_stored(const struct context *context, const void *key) {
    struct stored_value *stored;
    LL_SEARCH_SCALAR(context->storage, stored, key, key);
    return stored;
}

static CUresult storage_put(CUcontext handle, void *key, void *value,
                            storage_destructor *destructor) {
    ENTER();
    FIND_CONTEXT(context, handle);
    struct stored_value *stored = find_stored(context, key);
    if (!stored) {
        stored = allocate(sizeof *stored);
        LL_PREPEND(context->storage, stored);
    }
    *stored = (struct stored_value){key, value, destructor, stored->next};
    return CUDA_SUCCESS;
}

static CUresult storage_delete(CUcontext handle, void *key) {
    ENTER();
    FIND_CONTEXT(context, handle);
    struct stored_value *stored = find_stored(context, key);
    REQUIRE(stored, INVALID_HANDLE);
    LL_DELETE(context->storage, stored);
    free(stored);
    return CUDA_SUCCESS;
}

static CUresult storage_get(void **ret_value, CUcontext handle, void *key) {
    ENTER();
    FIND_CONTEXT(context, handle);
    struct stored_value *stored = find_stored(context, key);
    REQUIRE(stored, INVALID_HANDLE);
    return ANSWER(ret_value, stored->value);
}

void storage_destroy(struct context *context) {
    while (context->storage) {
        AUTO_FREE struct stored_value *stored = context->storage;
        CUcontext handle = context->object.handle;
        context->storage = stored->next;
        pthread_mutex_unlock(&driver_lock);
        if (stored->destructor)
            stored->destructor(handle, stored->key, stored->value);
        pthread_mutex_lock(&driver_lock);
    }
}

static CUresult private_check_stream(CUstream handle) {
    ENTER();
    FIND_STREAM(stream, handle);
    return CUDA_SUCCESS;
}

static CUresult private_context_id(CUcontext handle, uint64_t *ret_id) {
    ENTER();
    FIND_CONTEXT(context, handle);
    return ANSWER(ret_id, context->generation);
}

/* The inner pointer is the context's id here, so that one from before a reset can be told. */
static CUresult private_inner_stream(CUcontext handle, CUstream stream_handle,
                                     uint64_t *ret_inner) {
    ENTER();
    FIND_CONTEXT(context, handle);
    FIND_STREAM(stream, stream_handle);
    return ANSWER(ret_inner, context->generation);
}

static CUresult private_use_inner_stream(CUcontext handle, uint64_t inner) {
    ENTER();
    FIND_CONTEXT(context, handle);
    return inner == context->generation ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

static CUresult private_visit_functions(CUcontext context_handle, CUmodule handle,
                                        void (*visit)(void *, CUfunction, const char *),
                                        void *data) {
    ENTER();
    FIND_CONTEXT(context, context_handle);
    FIND(module, module, KIND_MODULE, handle);
    for (size_t i = 0; i < module->program->symbols.kernel_count; i++)
        visit(data, module->functions[i]->object.handle, module->program->symbols.kernels[i]);
    return CUDA_SUCCESS;
}

static const CUuuid context_uuid = {
    "\x21\x31\x8c\x60\x97\x14\x32\x48\x8c\xa6\x41\xff\x73\x24\xc8\xf2"};
static const void *const context_table[52] = {
    (void *)(52 * sizeof(void *)), [4] = private_context_id, [39] = private_use_inner_stream,
    [51] = private_inner_stream};

static const CUuuid module_uuid = {
    "\x6e\x16\x3f\xbe\xb9\x58\x44\x4d\x83\x5c\xe1\x82\xaf\xf1\x99\x1e"};
static const void *const module_table[8] = {
    (void *)(8 * sizeof(void *)), [7] = private_visit_functions};

static const CUuuid storage_uuid = {
    "\xc6\x93\x33\x6e\x11\x21\xdf\x11\xa8\xc3\x68\xf3\x55\xd8\x95\x93"};
static const void *const storage_table[] = {storage_put, storage_delete, storage_get, NULL};

static const CUuuid simulated_uuid = {"simulated-table!"};
static const void *const simulated_table[] = {(void *)(2 * sizeof(void *)), private_check_stream};

CUresult cuGetExportTable(const void **ret_table, const CUuuid *uuid) {
    REQUIRE(ret_table && uuid, INVALID_VALUE);
    *ret_table = NULL;
    if (memcmp(uuid, &storage_uuid, sizeof *uuid) == 0)
        *ret_table = storage_table;
    if (memcmp(uuid, &simulated_uuid, sizeof *uuid) == 0)
        *ret_table = simulated_table;
    if (memcmp(uuid, &context_uuid, sizeof *uuid) == 0)
        *ret_table = context_table;
    if (memcmp(uuid, &module_uuid, sizeof *uuid) == 0)
        *ret_table = module_table;
    return *ret_table ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
