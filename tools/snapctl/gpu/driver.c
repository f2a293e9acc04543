#include "tools/snapctl/gpu/driver.h"

#include <dlfcn.h>

static void *libc_dlsym(void *library, const char *name) {
    void *(*lookup)(void *, const char *) = NULL;
    *(void **)&lookup = dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5");
    return lookup(library, name);
}

int driver_open(void) {
    if (!driver_load(DRIVER_FROM_DISK, libc_dlsym))
        return fail(OUTCOME_FAILED,
                    "cannot load the NVIDIA driver: %s; install it, or start the container with "
                    "`--gpus all`",
                    dlerror());
    return 0;
}

int driver_start(void) {
    TRY(driver_open());
    return DRIVER_CALL(cuInit, 0);
}

int driver_version(void) {
    int version = 0;
    return driver.cuDriverGetVersion(&version) == CUDA_SUCCESS ? version : 0;
}

int driver_check_moves(void) {
    if (driver_version() >= 13000)
        return 0;
    return fail(
        OUTCOME_REFUSED,
        "moving to another GPU needs driver 580 or later; restore it on the GPU that it had");
}
