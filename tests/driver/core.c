/* Settings, initialisation, and failing on request. */
#include "tests/driver/core.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "tests/driver/checkpoint.h"
#include "tests/driver/gpus.h"
#include "tests/driver/setting.h"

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

static void read_fault(void) {
    fault.name = setting_text("SIMCUDA_FAIL");
    if (!fault.name)
        return;
    const char *colon = strchr(fault.name, ':');
    fault.name_length = colon ? (size_t)(colon - fault.name) : 0;
    char *end;
    fault.number = strtoull(colon ? colon + 1 : fault.name, &end, 10);
    fault.persistent = *end == '+';
    if (!fault.number || end[fault.persistent])
        setting_reject("SIMCUDA_FAIL", fault.name);
}

static void note_fork(void) {
    forked = initialised;
}

static void read_settings(void) {
    current_settings = (struct settings){
        .device_file = setting_text("SIMCUDA_DEVICE_FILE"),
        .hidden = setting_text("SIMCUDA_HIDE"),
        .misplace = setting_number("SIMCUDA_MISPLACE", 0, 1),
        .version = (int)setting_number("SIMCUDA_VERSION", CUDA_VERSION, INT32_MAX),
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

static bool setting_fails(const char *name) {
    settings();
    if (!fault.number || !fault_applies_to(name))
        return false;
    uint64_t call = ++fault.calls;
    if (call == fault.number)
        complain("failing %s, as SIMCUDA_FAIL asks", name);
    return call == fault.number || (call > fault.number && fault.persistent);
}

__attribute__((weak, visibility("default"))) bool simcuda_call_fails(void);

CUresult inject_fault(const char *name) {
    if (!setting_fails(name) && !(simcuda_call_fails && simcuda_call_fails()))
        return CUDA_SUCCESS;
    return strstr(name, "Alloc") || strstr(name, "Create") ? CUDA_ERROR_OUT_OF_MEMORY
                                                           : CUDA_ERROR_UNKNOWN;
}

bool is_initialised(void) {
    return initialised && !forked;
}

CUresult call_admit(const char *name) {
    REQUIRE(is_initialised(), NOT_INITIALIZED);
    REQUIRE(!in_host_function, NOT_PERMITTED);
    return inject_fault(name);
}

CUresult cuInit(unsigned flags) {
    REQUIRE(!forked, NOT_INITIALIZED);
    REQUIRE(flags == 0, INVALID_VALUE);
    CHECK(inject_fault(__func__));
    CALL_SCOPE();
    if (!initialised) {
        CHECK(gpus_find());
        checkpoint_prepare();
        initialised = true;
    }
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *ret_version) {
    return ANSWER(ret_version, settings()->version);
}
