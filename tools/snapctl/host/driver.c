#include "tools/snapctl/host/driver.h"

#include <dlfcn.h>

#include "common/base/failure.h"

static int look_up(void *library, const char *name, void *ret_function) {
    void *function = dlsym(library, name);
    *(void **)ret_function = function;
    return function ? 0 : fail(OUTCOME_FAILED, "the NVIDIA driver is too old: it lacks %s", name);
}

int driver_start(struct driver *ret_driver) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return fail(OUTCOME_FAILED, "cannot load the NVIDIA driver: %s", dlerror());
#define LOOK_UP(name) TRY(look_up(library, #name, &ret_driver->name));
    DRIVER_FUNCTIONS(LOOK_UP)
#undef LOOK_UP
    ret_driver->has_context_events = dlsym(library, "cuCtxRecordEvent") != NULL;
    return DRIVER_CALL(ret_driver, cuInit, 0);
}

int driver_check(const struct driver *driver, CUresult status, const char *call) {
    if (status == CUDA_SUCCESS)
        return 0;
    const char *name = NULL;
    (void)driver->cuGetErrorName(status, &name);
    return fail(status == CUDA_ERROR_OUT_OF_MEMORY ? OUTCOME_RETRY : OUTCOME_FAILED,
                "%s failed with %s (%d)", call, name ? name : "an unknown error", (int)status);
}
