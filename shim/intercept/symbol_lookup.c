#include "shim/intercept/symbol_lookup.h"

#include <dlfcn.h>
#include <stdatomic.h>

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/core/passthrough_wrappers.h"
#include "shim/core/settings.h"
#include "shim/intercept/nvml.h"
#include "shim/intercept/patch_symbols.h"
#include "shim/objects/memory/lease.h"
#include "shim/objects/object.h"

typedef void *dlsym_function(void *handle, const char *name);

UNSANITIZED static dlsym_function *libc_dlsym(void) {
    static dlsym_function *_Atomic found;
    if (!found)
        found = (dlsym_function *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return found;
}

UNSANITIZED static bool is_driver_style(const char *name) {
    return name && name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
}

static int compare_name(const void *name, const void *wrapper) {
    return strcmp(name, ((const struct wrapper *)wrapper)->name);
}

static const struct wrapper *wrapper_named(const char *name) {
    return bsearch(name, wrappers, wrapper_count, sizeof *wrappers, compare_name);
}

uint64_t lookup_refuse(const struct opaque_call *call) {
    say(LEVEL_ERROR,
        "%s fails: this gpusnap does not know it, so cannot translate its handles after a "
        "resume by replay; call it before the first suspend, or suspend with --engine driver",
        call->name);
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* Its structs may hold handles, and we cannot tell where. */
static uint64_t call_unknown(struct opaque_call *call) {
    if (objects_translated)
        return lookup_refuse(call);
    blocker_note(BLOCKER_NEWER_CALL, call->name);
    lease_await(); /* it may allocate, and may not bear being made twice */
    return opaque_proceed(call);
}

/* The calls that register a buffer or an image take no handle of ours. */
static uint64_t call_graphics(struct opaque_call *call) {
    if (objects_translated && !text_starts_with(call->name, "cuGraphics"))
        return lookup_refuse(call);
    blocker_note(BLOCKER_UNSAVED_CALL, call->name);
    return opaque_proceed(call);
}

/* Graphics interop has headers of its own. */
static opaque_handler *handler_of(const char *name) {
    static const char *const graphics[] = {"cuGraphics", "cuGL", "cuEGL", "cuVDPAU"};
    if (text_starts_with(name, "cuGLGetDevices"))
        return opaque_proceed;
    for (size_t i = 0; i < COUNT_OF(graphics); i++)
        if (text_starts_with(name, graphics[i]))
            return call_graphics;
    return call_unknown;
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
    return best ? best->function : opaque_wrap(name, real, handler_of(name));
}

/* The library exports the names that it knows, so the loader finds their wrappers by itself. */
static void *wrap_if_unknown(const char *name, void *real) {
    return is_driver_style(name) && !wrapper_named(name) ? wrap(name, real) : real;
}

static bool load_driver(enum driver_loading loading) {
    static atomic_bool is_patched;
    if (!driver_load(loading, libc_dlsym()))
        return false;
    if (!is_patched && !patch_symbols("libcuda.so.1", wrap_if_unknown))
        blocker_note(BLOCKER_UNWRAPPED, "those that cuda.h lacks");
    is_patched = true;
    return true;
}

bool lookup_load_driver(void) {
    return load_driver(DRIVER_FROM_DISK);
}

static void *dlsym_of_wrapped_name(void *handle, const char *name) {
    bool library = load_driver(DRIVER_IF_PRESENT);
    void *found = libc_dlsym()(handle, name);
    const struct wrapper *wrapper = wrapper_named(name);
    if (library && *wrapper->real && found == *wrapper->real)
        return wrapper->function;
    if (found != wrapper->function || (library && *wrapper->real))
        return found;
    /* It found our export of something that the driver lacks. Look past it, which also leaves
     * dlerror() as it would have been. */
    return libc_dlsym()(RTLD_NEXT, name);
}

/* NVML is linked to the program, or else comes with a dlopen, which a dlsym follows. */
static void look_for_nvml(void *handle) {
    if (libc_dlsym()(handle, "nvmlShutdown"))
        nvml_intercept();
    (void)dlerror();
}

__attribute__((constructor)) static void look_for_linked_nvml(void) {
    look_for_nvml(RTLD_DEFAULT);
}

UNSANITIZED void *lookup_choose_dlsym(void *handle, const char *name) {
    /* The answer for RTLD_NEXT depends on who asks. Allocators ask while they cannot allocate. */
    if (is_driver_style(name) && wrapper_named(name))
        return handle == RTLD_NEXT ? libc_dlsym() : dlsym_of_wrapped_name;
    if (is_driver_style(name))
        (void)load_driver(DRIVER_IF_PRESENT);
    else if ((handle != RTLD_NEXT && handle != RTLD_DEFAULT) || (name[0] == 'n' && name[1] == 'v'))
        look_for_nvml(handle);
    return libc_dlsym();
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
