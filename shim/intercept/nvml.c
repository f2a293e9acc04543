/* A process that has not started CUDA takes no part in a dump, but CRIU cannot carry the devices
 * that NVML has open. So a thread stands by to shut NVML down. A device's handle points into NVML's
 * own data, and is valid again once NVML has been asked for it again. */
#include "shim/intercept/nvml.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

#include "common/protocol/nvml_close_request.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/core/passthrough_wrappers.h"
#include "shim/intercept/patch_symbols.h"

#define SONAME "libnvidia-ml.so.1"

static struct {
    int (*init)(void), (*shutdown)(void);
    int (*get_count)(unsigned *ret_count);
    int (*get_device)(unsigned index, void **ret_device);
} nvml;

/* Calls share the lock. Closing and opening hold it alone, and busy callers cannot starve them. */
#define STATE_INIT                                                                                 \
    { .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP }
static struct state {
    pthread_rwlock_t lock;
    atomic_uint closed_users; /* NVML counts its users, and lets go only after the last */
    atomic_bool is_offered;
    struct nvml_request *_Atomic request;
    int request_fd;
    ino_t request_inode;
} state = STATE_INIT;

/* NVML calls its own functions by name too. */
static _Thread_local bool is_inside;

static bool is_open(void) {
    unsigned count;
    return nvml.get_count(&count) == 0;
}

static void *close_on_request(void *argument) {
    struct nvml_request *request = argument;
    is_inside = true;
    for (;;) {
        (void)syscall(SYS_futex, &request->is_closed, FUTEX_WAIT, 0, NULL);
        /* Other calls queue behind us, so we do not outwait a slow one. A dump wakes us again. */
        struct timespec deadline = {time(NULL) + 2, 0};
        if (flock(state.request_fd, LOCK_SH | LOCK_NB) < 0 && errno == EWOULDBLOCK &&
            pthread_rwlock_timedwrlock(&state.lock, &deadline) == 0) {
            while (!*request->blocker && nvml.shutdown() == 0)
                state.closed_users++;
            __atomic_store_n(&request->is_closed, 1, __ATOMIC_RELEASE);
            while (flock(state.request_fd, LOCK_SH) < 0 && errno == EINTR)
                continue;
            __atomic_store_n(&request->is_closed, 0, __ATOMIC_RELEASE);
            pthread_rwlock_unlock(&state.lock);
        }
        (void)flock(state.request_fd, LOCK_UN);
    }
    return NULL;
}

/* If this fails, a dump finds the devices with no way to close them, and refuses. */
static void offer_to_close(void) {
    if (state.is_offered || !is_open() || atomic_exchange(&state.is_offered, true))
        return;
    PRESERVE_THREAD_STATE();
    AUTO_CLOSE int fd = memfd_create(NVML_REQUEST_NAME, MFD_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0 || ftruncate(fd, sizeof *state.request) < 0)
        return;
    void *request = mmap(NULL, sizeof *state.request, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    state.request_fd = fd;
    state.request_inode = status.st_ino;
    if (request != MAP_FAILED &&
        thread_start_detached("gpusnap-nvml", close_on_request, request) == 0) {
        state.request = request;
        fd = -1;
    }
}

static void reopen(void) {
    PRESERVE_THREAD_STATE();
    pthread_rwlock_wrlock(&state.lock);
    void *device;
    unsigned count = 0;
    if (state.closed_users) {
        for (; state.closed_users; state.closed_users--)
            (void)nvml.init();
        (void)nvml.get_count(&count);
        for (unsigned i = 0; i < count; i++) /* some may be forbidden */
            (void)nvml.get_device(i, &device);
    }
    pthread_rwlock_unlock(&state.lock);
}

static void track_blocker(const char *name, bool succeeded) {
    /* What these give out does not outlive a shutdown. */
    static const char *const makers[] = {"EventSetCreate", "GpuInstance", "ComputeInstance",
                                         "GetMigDeviceHandle", "ExportTable"};
    struct nvml_request *request = state.request;
    if (!request || !succeeded)
        return;
    if (*request->blocker && strcmp(name, "nvmlShutdown") == 0 && !is_open())
        *request->blocker = 0;
    for (size_t i = 0; i < COUNT_OF(makers); i++)
        if (strstr(name, makers[i]))
            COPY_TEXT(request->blocker, name);
}

static uint64_t call_nvml(struct opaque_call *call) {
    if (is_inside)
        return opaque_proceed(call);
    is_inside = true;
    pthread_rwlock_rdlock(&state.lock);
    while (state.closed_users) {
        pthread_rwlock_unlock(&state.lock);
        reopen();
        pthread_rwlock_rdlock(&state.lock);
    }
    uint64_t result = opaque_proceed(call);
    offer_to_close();
    track_blocker(call->name, (int)result == 0);
    pthread_rwlock_unlock(&state.lock);
    is_inside = false;
    return result;
}

static void *choose(const char *name, void *real) {
    return text_starts_with(name, "nvml") ? opaque_wrap_ungated(name, real, call_nvml) : real;
}

/* NVML itself is closed in a child, until the child opens it. */
static void after_fork_in_child(void) {
    struct stat status;
    if (state.request && fstat(state.request_fd, &status) == 0 &&
        status.st_ino == state.request_inode)
        close_pointed(&state.request_fd);
    if (state.request)
        (void)munmap(state.request, sizeof *state.request);
    state = (struct state)STATE_INIT;
    if (is_inside)
        pthread_rwlock_rdlock(&state.lock);
}

/* Threads may meet here. None waits for another, which may be waiting for the loader's lock. */
void nvml_intercept(void) {
    static atomic_bool is_done;
    static _Thread_local volatile bool
        is_looking; /* dlsym is declared a leaf, but comes back here */
    if (is_done || is_looking)
        return;
    PRESERVE_THREAD_STATE();
    void *library = dlopen(SONAME, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        return;
    is_looking = true;
    *(void **)&nvml.init = dlsym(library, "nvmlInit_v2");
    *(void **)&nvml.shutdown = dlsym(library, "nvmlShutdown");
    *(void **)&nvml.get_count = dlsym(library, "nvmlDeviceGetCount_v2");
    *(void **)&nvml.get_device = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
    is_looking = false;
    bool is_patched = nvml.init && nvml.shutdown && nvml.get_count && nvml.get_device &&
                      patch_symbols(SONAME, choose);
    if (atomic_exchange(&is_done, true) || !is_patched)
        return;
    (void)pthread_atfork(NULL, NULL, after_fork_in_child);
    offer_to_close(); /* a constructor may have opened it */
}
