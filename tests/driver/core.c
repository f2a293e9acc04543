/* Settings, initialisation, and failing on request. */
#include "tests/driver/core.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
_Thread_local bool in_host_function, per_thread_call;

static atomic_bool initialised, forked;
static struct settings current_settings;

static struct {
    const char *name;
    size_t name_length;
    uint64_t number;
    bool persistent;
    _Atomic uint64_t calls;
} fault;

void complain(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simcuda: %s\n", text);
}

void *allocate(size_t size) {
    void *bytes = calloc(1, MAX(size, 1));
    if (!bytes)
        abort();
    return bytes;
}

void *duplicate(const void *bytes, size_t size) {
    return memcpy(allocate(size), bytes, size);
}

uint64_t new_id(void) {
    static _Atomic uint64_t last;
    return ++last;
}

uint64_t thread_id(void) {
    static _Thread_local uint64_t id;
    if (!id)
        id = new_id();
    return id;
}

static char *text_setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? duplicate(value, strlen(value) + 1) : NULL;
}

/* A mistyped setting must not pass for a test of something else, so it ends the process. */
static void reject_setting(const char *name) {
    complain("cannot use %s=%s", name, getenv(name));
    abort();
}

static uint64_t number_setting(const char *name, uint64_t otherwise, uint64_t most) {
    AUTO_FREE char *text = text_setting(name);
    if (!text)
        return otherwise;
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (*end || number > most)
        reject_setting(name);
    return number;
}

static void read_fault(void) {
    fault.name = text_setting("SIMCUDA_FAIL");
    if (!fault.name)
        return;
    const char *colon = strchr(fault.name, ':');
    fault.name_length = colon ? (size_t)(colon - fault.name) : 0;
    char *end;
    fault.number = strtoull(colon ? colon + 1 : fault.name, &end, 10);
    fault.persistent = *end == '+';
    if (!fault.number || end[fault.persistent])
        reject_setting("SIMCUDA_FAIL");
}

static void note_fork(void) {
    forked = initialised;
}

static void read_settings(void) {
    current_settings = (struct settings){
        .memory = number_setting("SIMCUDA_MEMORY", 16 * GIB, 1024 * GIB),
        .device_count = (int)number_setting("SIMCUDA_DEVICES", 1, DEVICES_MAX),
        .device_file = text_setting("SIMCUDA_DEVICE_FILE"),
        .hidden = text_setting("SIMCUDA_HIDE"),
        .misplace = number_setting("SIMCUDA_MISPLACE", 0, 1),
    };
    read_fault();
    pthread_atfork(NULL, NULL, note_fork);
}

const struct settings *settings(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return &current_settings;
}

/* cuMemAlloc names cuMemAlloc_v2 too, but not cuMemAllocHost. */
static bool fault_applies_to(const char *name) {
    return fault.name_length == 0 ||
           (strncmp(name, fault.name, fault.name_length) == 0 && !isalnum(name[fault.name_length]));
}

static CUresult inject_fault(const char *name) {
    settings();
    if (!fault.number || !fault_applies_to(name))
        return CUDA_SUCCESS;
    uint64_t call = ++fault.calls;
    if (call == fault.number)
        complain("failing %s, as SIMCUDA_FAIL asks", name);
    else if (call < fault.number || !fault.persistent)
        return CUDA_SUCCESS;
    return strstr(name, "Alloc") || strstr(name, "Create") ? CUDA_ERROR_OUT_OF_MEMORY
                                                           : CUDA_ERROR_UNKNOWN;
}

CUresult call_admit(const char *name) {
    REQUIRE(initialised && !forked, NOT_INITIALIZED);
    REQUIRE(!in_host_function, NOT_PERMITTED);
    return inject_fault(name);
}

CUresult device_check(CUdevice device) {
    REQUIRE(device >= 0 && device < settings()->device_count, INVALID_DEVICE);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(!forked, NOT_INITIALIZED);
    REQUIRE(flags == 0, INVALID_VALUE);
    CHECK(inject_fault(__func__));
    REQUIRE(settings()->device_count > 0, NO_DEVICE);
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *ret_version) {
    return ANSWER(ret_version, CUDA_VERSION);
}
