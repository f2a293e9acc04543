/* Finding entry points and the names of errors. None of this needs cuInit. */
#include "tests/driver/lookup.h"

#include "tests/driver/core.h"

/* Stands for what a driver newer than the header would add. */
EXPORT CUresult cuFutureFeature(int *ret_value);

CUresult cuFutureFeature(int *ret_value) {
    ENTER();
    return ANSWER(ret_value, 42);
}

/* It is in cudaGL.h, and so as unknown to the library. */
EXPORT CUresult cuGraphicsGLRegisterBuffer(uintptr_t *ret_resource, unsigned buffer,
                                           unsigned flags);

CUresult cuGraphicsGLRegisterBuffer(uintptr_t *ret_resource, unsigned buffer, unsigned flags) {
    ENTER();
    REQUIRE(!flags, INVALID_VALUE);
    return ANSWER(ret_resource, buffer);
}

int refuse_unsimulated(const char *symbol) {
    complain("%s is not simulated", symbol);
    return CUDA_ERROR_NOT_SUPPORTED;
}

static bool is_hidden(const char *name) {
    for (const char *list = settings()->hidden; list && *list;) {
        size_t length = strcspn(list, ",");
        if (length == strlen(name) && strncmp(list, name, length) == 0)
            return true;
        list += length + strspn(list + length, ", ");
    }
    return false;
}

static CUresult look_up(const char *name, void **ret_function, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult *ret_status) {
    REQUIRE(name && ret_function && version <= CUDA_VERSION &&
                flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
            INVALID_VALUE);
    bool wants_per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    const struct variant *best = NULL;
    *ret_status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    for (const struct variant *each = variants; each < variants + variant_count; each++) {
        if (strcmp(each->name, name) != 0 || is_hidden(name))
            continue;
        *ret_status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        if (each->version <= version && (wants_per_thread || !each->is_per_thread))
            best = each;
    }
    if (best)
        *ret_status = CU_GET_PROC_ADDRESS_SUCCESS;
    return ANSWER(ret_function, best ? (void *)best->function : NULL);
}

CUresult cuGetProcAddress(const char *name, void **ret_function, int version, cuuint64_t flags) {
    CUdriverProcAddressQueryResult status;
    CHECK(look_up(name, ret_function, version, flags, &status));
    return *ret_function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuGetProcAddress_v2(const char *name, void **ret_function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *ret_status) {
    CUdriverProcAddressQueryResult unwanted;
    return look_up(name, ret_function, version, flags, ret_status ? ret_status : &unwanted);
}

static CUresult describe(CUresult status, bool as_text, const char **ret_words) {
    for (size_t i = 0; i < error_name_count; i++)
        if (error_names[i].status == (int)status)
            return ANSWER(ret_words, as_text ? error_names[i].text : error_names[i].name);
    SET_IF_ASKED(ret_words, NULL);
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult status, const char **ret_name) {
    return describe(status, false, ret_name);
}

CUresult cuGetErrorString(CUresult status, const char **ret_text) {
    return describe(status, true, ret_text);
}
