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

static CUresult private_get_function(CUmodule handle, CUfunction *ret_function, const char *name) {
    ENTER();
    return module_get_function(ret_function, handle, name);
}

static CUresult private_check_stream(CUstream handle) {
    ENTER();
    FIND_STREAM(stream, handle);
    return CUDA_SUCCESS;
}

static const CUuuid storage_uuid = {
    "\xc6\x93\x33\x6e\x11\x21\xdf\x11\xa8\xc3\x68\xf3\x55\xd8\x95\x93"};
static const void *const storage_table[] = {storage_put, storage_delete, storage_get, NULL};

static const CUuuid simulated_uuid = {"simulated-table!"};
static const void *const simulated_table[] = {(void *)(3 * sizeof(void *)), private_get_function,
                                              private_check_stream};

CUresult cuGetExportTable(const void **ret_table, const CUuuid *uuid) {
    REQUIRE(ret_table && uuid, INVALID_VALUE);
    *ret_table = NULL;
    if (memcmp(uuid, &storage_uuid, sizeof *uuid) == 0)
        *ret_table = storage_table;
    if (memcmp(uuid, &simulated_uuid, sizeof *uuid) == 0)
        *ret_table = simulated_table;
    return *ret_table ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
