/* Legacy IPC. A child, forked before cuInit, runs one function at a time for the test. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/driver/fixture.h"

#define LAZY CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

typedef CUresult errand(void);

static struct {
    CUipcMemHandle memory_handle;
    CUipcEventHandle event_handle;
    CUdeviceptr address; /* in the child */
    CUevent event;
} * shared;
static int errands[2], statuses[2];
static pid_t child;

static void run_errands(void) {
    close(errands[1]);
    if (cuInit(0) || cuCtxCreate(&context, NULL, 0, 0))
        _exit(1);
    for (errand *next; read(errands[0], &next, sizeof next) == sizeof next;) {
        CUresult status = next();
        if (write(statuses[1], &status, sizeof status) < 0)
            break;
    }
    _exit(0);
}

static void start_both(void) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert(shared != MAP_FAILED && pipe(errands) == 0 && pipe(statuses) == 0);
    if ((child = fork()) == 0)
        run_errands();
    close(statuses[1]);
    start();
}

static void end_child(void) {
    close(errands[1]);
    waitpid(child, NULL, 0);
}

TestSuite(ipc, .init = start_both, .fini = end_child, .timeout = 60);

static CUresult in_child(errand *function) {
    CUresult status;
    cr_assert(write(errands[1], &function, sizeof function) == sizeof function);
    cr_assert(read(statuses[0], &status, sizeof status) == sizeof status);
    return status;
}

static CUresult open_memory(void) {
    return cuIpcOpenMemHandle(&shared->address, shared->memory_handle, LAZY);
}

static CUresult close_memory(void) {
    return cuIpcCloseMemHandle(shared->address);
}

static CUresult copy_first_word_to_second(void) {
    CUresult status = cuMemcpyDtoD(shared->address + 4, shared->address, 4);
    return status ? status : cuCtxSynchronize();
}

static CUresult open_event(void) {
    return cuIpcOpenEventHandle(&shared->event, shared->event_handle);
}

static CUresult query_event(void) {
    return cuEventQuery(shared->event);
}

static CUresult wait_in_stream(void) {
    CUresult status = cuStreamWaitEvent(NULL, shared->event, 0);
    return status ? status : cuStreamQuery(NULL);
}

static CUresult synchronise_event(void) {
    return cuEventSynchronize(shared->event);
}

static CUevent export_event(void) {
    CUevent event;
    OK(cuEventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
    OK(cuEventRecord(event, NULL));
    OK(cuIpcGetEventHandle(&shared->event_handle, event));
    return event;
}

static CUresult checkpoint_and_restore(void) {
    OK(cuCheckpointProcessLock(getpid(), NULL));
    OK(cuCheckpointProcessCheckpoint(getpid(), NULL));
    CUresult status = cuCheckpointProcessRestore(getpid(), NULL);
    return status ? status : cuCheckpointProcessUnlock(getpid(), NULL);
}

Test(ipc, memory_is_shared_until_the_last_close) {
    FAILS(INVALID_VALUE, in_child(open_memory));
    CUdeviceptr neighbour = allocate(4), words = allocate(8);
    OK(cuMemsetD32(neighbour, 1, 1));
    OK(cuMemsetD32(words, 7, 1));
    OK(cuCtxSynchronize());
    OK(cuIpcGetMemHandle(&shared->memory_handle, words));
    FAILS(INVALID_CONTEXT, open_memory());
    OK(in_child(open_memory));
    CUdeviceptr first = shared->address;
    OK(in_child(open_memory));
    cr_assert_eq(shared->address, first);
    OK(in_child(close_memory));
    OK(in_child(copy_first_word_to_second));
    cr_assert_eq(word_at(words + 4), 7);
    OK(in_child(close_memory));
    FAILS(INVALID_VALUE, in_child(copy_first_word_to_second));

    OK(cuMemFree(words));
    FAILS(INVALID_HANDLE, in_child(open_memory));
    OK(checkpoint_and_restore());
    cr_assert_eq(word_at(neighbour), 1);
}

Test(ipc, another_process_sees_an_event_s_recordings) {
    volatile int *flag = hold(NULL);
    CUevent event = export_event();
    OK(in_child(open_event));
    FAILS(NOT_READY, in_child(query_event));
    FAILS(NOT_READY, in_child(wait_in_stream));
    *flag = 1;
    OK(in_child(synchronise_event));
    OK(in_child(cuCtxSynchronize));

    flag = hold(NULL);
    OK(cuEventRecord(event, NULL));
    FAILS(NOT_READY, in_child(query_event));
    OK(cuEventDestroy(event));
    FAILS(INVALID_HANDLE, in_child(open_event));
    *flag = 1;
    OK(in_child(synchronise_event));
}

Test(ipc, a_restore_fails_unless_a_reset_has_ended_every_export) {
    export_event();
    OK(cuIpcGetMemHandle(&shared->memory_handle, allocate(4)));
    OK(cuDevicePrimaryCtxReset(0));
    start();
    OK(checkpoint_and_restore());
    FAILS(INVALID_HANDLE, in_child(open_event));
    FAILS(INVALID_HANDLE, in_child(open_memory));
    export_event();
    FAILS(INVALID_VALUE, checkpoint_and_restore());
}
