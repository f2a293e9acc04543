#include "tools/snapctl/gpu/cufile.h"

#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

#include "common/base/util.h"
#include "tools/snapctl/gpu/cufile_api.h"

#define LIBRARY "libcufile.so.0"
#define LOG_VARIABLE "CUFILE_LOGFILE_PATH"
#define VERSION_1_0 1000

#define AS_MEMBER(type, name, parameters) type(*name) parameters;
static struct { CUFILE_ENTRIES(AS_MEMBER) } cufile;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_loaded, is_open, is_silenced;

void cufile_prepare(void) {
    if (!getenv(LOG_VARIABLE))
        is_silenced = setenv(LOG_VARIABLE, "/dev/null", 0) == 0;
}

void cufile_unprepare(void) {
    if (is_silenced)
        (void)unsetenv(LOG_VARIABLE);
    is_silenced = false;
}

bool cufile_has_module(void) {
    return access("/proc/driver/nvidia-fs", F_OK) == 0;
}

static int check(struct cufile_status status, const char *call) {
    if (!status.error)
        return 0;
    return fail(OUTCOME_FAILED, "%s failed with %d; set " LOG_VARIABLE " to a file to learn why",
                call, status.error);
}

static int look_up(void *library, const char *name, void *ret_function) {
    *(void **)ret_function = dlsym(library, name);
    return *(void **)ret_function ? 0 : fail(OUTCOME_FAILED, LIBRARY " is too old for %s", name);
}

int cufile_load(void) {
    LOCK_SCOPE(&lock);
    if (is_loaded)
        return 0;
    void *library = dlopen(LIBRARY, RTLD_LAZY);
    if (!library) {
        failure_set("cannot load cuFile: %s", dlerror());
        library = dlopen("/usr/local/cuda/lib64/" LIBRARY, RTLD_LAZY);
    }
    if (!library)
        return -OUTCOME_FAILED;
#define LOOK_UP(type, name, parameters) TRY(look_up(library, #name, &cufile.name));
    CUFILE_ENTRIES(LOOK_UP)
    is_loaded = true;
    return 0;
}

int cufile_open(void) {
    TRY(cufile_load());
    LOCK_SCOPE(&lock);
    if (is_open)
        return 0;
    /* Each release that was tried, from 1.11 to 1.19, waits in a loop for the end of that file. */
    int version = 0;
    TRY(check(cufile.cuFileGetVersion(&version), "cuFileGetVersion"));
    if (version >= VERSION_1_0 && access("/proc/modules", R_OK) < 0)
        return fail(OUTCOME_FAILED, "cuFile would hang, since this kernel has no /proc/modules");
    TRY(check(cufile.cuFileDriverOpen(), "cuFileDriverOpen"));
    is_open = true;
    return 0;
}

void cufile_close(void) {
    LOCK_SCOPE(&lock);
    if (!is_open)
        return;
    (void)cufile.cuFileDriverClose_v2();
    is_open = false;
    int is_active;
    for (CUdevice device = 0;
         driver.cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &is_active) == CUDA_SUCCESS;
         device++)
        if (is_active)
            (void)driver.cuDevicePrimaryCtxReset_v2(device);
}

bool cufile_has_drives(void) {
    struct cufile_properties properties = {0};
    return !cufile.cuFileDriverGetProperties(&properties).error && properties.drives;
}

int cufile_add_file(int fd, struct cufile_file **ret_file) {
    struct cufile_source source = {.type = CUFILE_BY_DESCRIPTOR, .fd = fd};
    struct cufile_file *file = NULL;
    TRY(check(cufile.cuFileHandleRegister(&file, &source), "cuFileHandleRegister"));
    *ret_file = file;
    return 0;
}

void cufile_remove_file(struct cufile_file *file) {
    cufile.cuFileHandleDeregister(file);
}

bool cufile_add_buffer(CUdeviceptr buffer, size_t size) {
    return !cufile.cuFileBufRegister((void *)buffer, size, 0).error;
}

void cufile_remove_buffer(CUdeviceptr buffer) {
    (void)cufile.cuFileBufDeregister((void *)buffer);
}

int cufile_read(struct cufile_file *file, CUdeviceptr buffer, size_t size, uint64_t offset,
                size_t needed) {
    ssize_t count = cufile.cuFileRead(file, (void *)buffer, size, (off_t)offset, 0);
    if (count < -1)
        return check((struct cufile_status){.error = (int)-count}, "cuFileRead");
    if (count < (ssize_t)needed)
        return fail_errno(count < 0 ? errno : ENODATA, "cuFileRead failed");
    return 0;
}
