/* A library to preload beside gpusnap's, which measures the pauses that a program sees.
 *
 * It listens on the socket that HEARTBEAT_SOCKET names, and is idle until someone connects. Then
 * its thread runs an empty kernel, waits for it, and sleeps for a millisecond, over and over. Each
 * byte that it gets is answered by a line of JSON on the gaps between beats since the last. */
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "benchmarks/check.h"
#include "common/base/failure.h"
#include "common/base/util.h"

#define SOCKET_VARIABLE "HEARTBEAT_SOCKET"
#define REST_MS 1

#define ENTRY_POINTS(X)                                                                            \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDevicePrimaryCtxRelease_v2)                                                                \
    X(cuCtxSetCurrent)                                                                             \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleGetFunction)                                                                         \
    X(cuModuleUnload)                                                                              \
    X(cuStreamCreate)                                                                              \
    X(cuStreamSynchronize)                                                                         \
    X(cuStreamDestroy_v2)                                                                          \
    X(cuLaunchKernel)

struct heart {
#define DECLARE(name) __typeof__(name) *name;
    ENTRY_POINTS(DECLARE)
    CUmodule module;
    CUfunction function;
    CUstream stream;
};

struct gaps {
    unsigned count;
    uint64_t longest_ns, longest_from_ns;
};

static const char kernel_source[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry beat()\n{\nret;\n}\n";

static int listener;

/* Finds the driver as the CUDA runtime does, so that the calls take the program's own way. */
static struct heart heart_open(void) {
    void *driver = found(dlopen("libcuda.so.1", RTLD_NOW));
#define FIND(name) .name = found(dlsym(driver, #name)),
    struct heart heart = {ENTRY_POINTS(FIND)};
    CUcontext context;
    CHECK(heart.cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(heart.cuCtxSetCurrent(context));
    CHECK(heart.cuModuleLoadData(&heart.module, kernel_source));
    CHECK(heart.cuModuleGetFunction(&heart.function, heart.module, "beat"));
    CHECK(heart.cuStreamCreate(&heart.stream, CU_STREAM_NON_BLOCKING));
    return heart;
}

static void heart_close(const struct heart *heart) {
    CHECK(heart->cuStreamDestroy_v2(heart->stream));
    CHECK(heart->cuModuleUnload(heart->module));
    CHECK(heart->cuCtxSetCurrent(NULL));
    CHECK(heart->cuDevicePrimaryCtxRelease_v2(0));
}

static bool is_intercepted(const struct heart *heart) {
    Dl_info info;
    return dladdr(heart->cuLaunchKernel, &info) && strstr(info.dli_fname, "libgpusnap");
}

/* Returns when it ended. */
static uint64_t beat(const struct heart *heart) {
    CHECK(heart->cuLaunchKernel(heart->function, 1, 1, 1, 1, 1, 1, 0, heart->stream, NULL, NULL));
    CHECK(heart->cuStreamSynchronize(heart->stream));
    return monotonic_ns();
}

static void report(int client, const struct gaps *gaps, bool intercepted) {
    (void)dprintf(client,
                  "{\"intercepted\": %s, \"beats\": %u, \"longest_s\": %.6f, "
                  "\"longest_from_s\": %.6f}\n",
                  intercepted ? "true" : "false", gaps->count, (double)gaps->longest_ns / NS_PER_S,
                  (double)gaps->longest_from_ns / NS_PER_S);
}

/* A beat comes between a question and its answer, so that a pause under way is counted. */
static void beat_until_hang_up(const struct heart *heart, int client) {
    bool intercepted = is_intercepted(heart);
    struct gaps gaps = {0};
    for (uint64_t last_ns = beat(heart);;) {
        char question;
        bool asked = poll(&(struct pollfd){.fd = client, .events = POLLIN}, 1, REST_MS) > 0;
        if (asked && read(client, &question, 1) != 1)
            return;

        uint64_t now_ns = beat(heart);
        gaps.count++;
        if (now_ns - last_ns > gaps.longest_ns) {
            gaps.longest_ns = now_ns - last_ns;
            gaps.longest_from_ns = last_ns;
        }
        last_ns = now_ns;
        if (asked) {
            report(client, &gaps, intercepted);
            gaps = (struct gaps){0};
        }
    }
}

static void *serve(void *unused) {
    (void)unused;
    for (int client; (client = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(client)) {
        struct heart heart = heart_open();
        beat_until_hang_up(&heart, client);
        heart_close(&heart);
    }
    err(1, "the heartbeat cannot accept a connection");
}

__attribute__((constructor)) static void start(void) {
    const char *path = getenv(SOCKET_VARIABLE);
    if (!path)
        return;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        errx(1, "%s is too long a path for a socket", path);
    COPY_TEXT(address.sun_path, path);
    unsetenv(SOCKET_VARIABLE); /* the program's children load this library too */

    listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) < 0 ||
        listen(listener, 1) < 0)
        err(1, "cannot listen on %s", address.sun_path);
    if (thread_start_detached("heartbeat", serve, NULL) < 0)
        errx(1, "%s", failure_text());
}
