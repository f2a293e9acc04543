#include "shim/objects/ipc/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

#include "common/base/util.h"
#include "shim/core/settings.h"

#define RANGE ((uint64_t)1 << 24)

static _Atomic int file = -1;

/* One descriptor for each exporter, since there may be thousands of imports. */
static struct exporter {
    uint64_t secret;
    int fd;
    size_t import_count;
    struct exporter *next;
} * exporters;

bool exports_are_ours(unsigned types) {
    return !types ||
           (types == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !settings()->driver_exports);
}

static int set_lock(int fd, short type, uint64_t id, uint64_t serial) {
    off_t byte = (off_t)(id * RANGE + serial % RANGE);
    return fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = type, .l_start = byte, .l_len = 1});
}

static int open_anew(int fd) {
    char path[48];
    (void)snprintf(path, sizeof path, "/proc/thread-self/fd/%d", fd);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static bool open_file(const struct ipc_handle *ipc_handle) {
    if (file >= 0)
        return true;
    int fd = memfd_create("gpusnap-export", MFD_CLOEXEC);
    if (pwrite(fd, ipc_handle, sizeof *ipc_handle, 0) != sizeof *ipc_handle)
        close_pointed(&fd);
    file = fd;
    return fd >= 0;
}

CUresult descriptor_make(const struct ipc_handle *ipc_handle, int *ret_fd) {
    int fd = open_file(ipc_handle) ? open_anew(file) : -1;
    if (lseek(fd, (off_t)ipc_handle->id, SEEK_SET) < 0 ||
        set_lock(fd, F_RDLCK, ipc_handle->id, 0) < 0) {
        close_pointed(&fd);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    *ret_fd = fd;
    return CUDA_SUCCESS;
}

/* Only a file in memory has seals, so no device is read. */
off_t descriptor_read_label(int fd, void *ret_label, size_t size) {
    struct stat status;
    if (fcntl(fd, F_GET_SEALS) < 0 || fstat(fd, &status) < 0 || status.st_size < (off_t)size)
        return -1;
    off_t offset = status.st_size - (off_t)size;
    return pread_all(fd, ret_label, size, (uint64_t)offset) == 0 ? offset : -1;
}

bool descriptor_read(int fd, struct ipc_handle *ret_handle) {
    if (descriptor_read_label(fd, ret_handle, sizeof *ret_handle) != 0)
        return false;
    ret_handle->id = (uint64_t)lseek(fd, 0, SEEK_CUR);
    return ret_handle->kind == IPC_HANDLE_PHYSICAL;
}

bool descriptor_is_held(uint64_t id) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)(id * RANGE), .l_len = RANGE};
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static struct exporter *exporter_of(const struct ipc_handle *ipc_handle) {
    struct exporter *exporter;
    LL_SEARCH_SCALAR(exporters, exporter, secret, ipc_handle->secret);
    return exporter;
}

void descriptor_hold(int fd, const struct ipc_handle *ipc_handle, uint64_t serial) {
    struct exporter *exporter = exporter_of(ipc_handle);
    if (!exporter && (exporter = malloc(sizeof *exporter))) {
        *exporter = (struct exporter){.secret = ipc_handle->secret, .fd = open_anew(fd)};
        LL_PREPEND(exporters, exporter);
    }
    if (!exporter)
        return;
    exporter->import_count++;
    (void)set_lock(exporter->fd, F_RDLCK, ipc_handle->id, serial);
}

void descriptor_let_go(const struct ipc_handle *ipc_handle, uint64_t serial) {
    struct exporter *exporter = exporter_of(ipc_handle);
    if (!exporter)
        return;
    (void)set_lock(exporter->fd, F_UNLCK, ipc_handle->id, serial);
    if (--exporter->import_count)
        return;
    LL_DELETE(exporters, exporter);
    close_pointed(&exporter->fd);
    free(exporter);
}
