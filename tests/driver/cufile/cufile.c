/* A libcufile.so.0 for tests. ../README.md has its rules. */
#include <cuda.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "common/base/util.h"
#include "tools/snapctl/gpu/cufile_api.h"

#define EXPORT(type, name, parameters) __attribute__((visibility("default"))) type name parameters;
CUFILE_ENTRIES(EXPORT)

enum {
    NOT_OPEN = 5001,
    BAD_FILE = 5008,
    DRIVER_FAILED = 5011,
    BAD_VALUE = 5022
};

struct cufile_file {
    int fd;
};

static atomic_bool is_open;
static atomic_uint read_count;

static struct cufile_status status_of(int error) {
    return (struct cufile_status){.error = is_open ? error : NOT_OPEN};
}

static bool fails_at(const char *step) {
    const char *setting = getenv("SIMCUFILE_FAIL");
    return setting && strcmp(setting, step) == 0;
}

/* 0.1, which is no release of NVIDIA's. */
struct cufile_status cuFileGetVersion(int *ret_version) {
    *ret_version = 10;
    return (struct cufile_status){0};
}

struct cufile_status cuFileDriverOpen(void) {
    const char *path = getenv("CUFILE_LOGFILE_PATH");
    AUTO_CLOSE int log = open(path ? path : "cufile.log", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    is_open = log >= 0 && !fails_at("open");
    return status_of(0);
}

struct cufile_status cuFileDriverClose_v2(void) {
    struct cufile_status status = status_of(0);
    is_open = false;
    return status;
}

struct cufile_status cuFileDriverGetProperties(struct cufile_properties *ret) {
    *ret = (struct cufile_properties){0};
    return status_of(0);
}

struct cufile_status cuFileHandleRegister(struct cufile_file **ret_file,
                                          struct cufile_source *source) {
    if (!is_open || source->type != CUFILE_BY_DESCRIPTOR || fails_at("file") ||
        !(*ret_file = malloc(sizeof **ret_file)))
        return status_of(BAD_FILE);
    (*ret_file)->fd = source->fd;
    return status_of(0);
}

void cuFileHandleDeregister(struct cufile_file *file) {
    free(file);
}

struct cufile_status cuFileBufRegister(const void *buffer, size_t size, int flags) {
    (void)buffer, (void)size, (void)flags;
    CUdevice device;
    bool failed = cuCtxGetDevice(&device) || cuDevicePrimaryCtxRetain(&(CUcontext){0}, device);
    return status_of(failed ? DRIVER_FAILED : 0);
}

struct cufile_status cuFileBufDeregister(const void *buffer) {
    (void)buffer;
    return status_of(0);
}

ssize_t cuFileRead(struct cufile_file *file, void *buffer, size_t size, off_t offset, off_t at) {
    if (!is_open || (size | (size_t)offset | (size_t)at) % PAGE_BYTES)
        return -status_of(BAD_VALUE).error;
    bool is_unlucky = read_count++ % 2 == 0;
    if (is_unlucky && fails_at("read")) {
        errno = EIO;
        return -1;
    }
    AUTO_FREE unsigned char *bytes = aligned_alloc(PAGE_BYTES, size);
    ssize_t count = bytes ? pread(file->fd, bytes, size, offset) : -1;
    if (count <= 0)
        return count;
    if (is_unlucky && fails_at("bytes"))
        memset(bytes, 0xa5, (size_t)count);
    return cuMemcpyHtoD((CUdeviceptr)buffer + at, bytes, (size_t)count) ? -DRIVER_FAILED : count;
}
