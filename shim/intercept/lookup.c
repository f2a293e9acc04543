#include "shim/intercept/lookup.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/intercept/opaque.h"

typedef void *dlsym_function(void *handle, const char *name);

UNSANITIZED static dlsym_function *libc_dlsym(void) {
    static dlsym_function *_Atomic found;
    if (!found)
        found = (dlsym_function *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return found;
}

bool lookup_load_driver(void) {
    return driver_load(DRIVER_FROM_DISK, libc_dlsym()) != NULL;
}

static int compare_name(const void *name, const void *wrapper) {
    return strcmp(name, ((const struct wrapper *)wrapper)->name);
}

static const struct wrapper *wrapper_named(const char *name) {
    return bsearch(name, wrappers, wrapper_count, sizeof *wrappers, compare_name);
}

/* Matching by address picks the very variant that the driver chose. The name settles which of
 * several entry points with one address was meant. */
static void *wrap(const char *name, void *real) {
    if (!driver_owns_code(real))
        return real;
    const struct wrapper *best = NULL;
    for (size_t i = 0; i < wrapper_count; i++)
        if (*wrappers[i].real == real && (!best || !strncmp(wrappers[i].name, name, strlen(name))))
            best = &wrappers[i];
    return best ? best->function : opaque_wrap_newer(name, real);
}

static void *dlsym_of_driver_name(void *handle, const char *name) {
    void *library = driver_load(DRIVER_IF_PRESENT, libc_dlsym());
    void *found = libc_dlsym()(handle, name);
    const struct wrapper *wrapper = wrapper_named(name);
    if (!wrapper)
        return library ? wrap(name, found) : found;
    if (library && *wrapper->real && found == *wrapper->real)
        return wrapper->function;
    if (found != wrapper->function || (library && *wrapper->real))
        return found;
    /* It found our export of something that the driver lacks. Look past it, which also leaves
     * dlerror() as it would have been. */
    return libc_dlsym()(RTLD_NEXT, name);
}

UNSANITIZED void *lookup_choose_dlsym(void *handle, const char *name) {
    bool driver_style =
        name && name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
    /* Only an explicit handle makes the answer independent of who asks. */
    bool ours =
        driver_style && handle != RTLD_NEXT && (handle != RTLD_DEFAULT || wrapper_named(name));
    return ours ? dlsym_of_driver_name : libc_dlsym();
}

CUresult hook_cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags) {
    CUresult status = driver.cuGetProcAddress(symbol, pfn, cudaVersion, flags);
    if (status == CUDA_SUCCESS && pfn)
        *pfn = wrap(symbol, *pfn);
    return status;
}

CUresult hook_cuGetProcAddress_v2(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
                                  CUdriverProcAddressQueryResult *symbolStatus) {
    CUresult status = driver.cuGetProcAddress_v2(symbol, pfn, cudaVersion, flags, symbolStatus);
    if (status == CUDA_SUCCESS && pfn)
        *pfn = wrap(symbol, *pfn);
    return status;
}
