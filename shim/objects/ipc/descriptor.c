#include "shim/objects/ipc/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/util.h"
#include "shim/core/settings.h"

static _Atomic int file = -1;

bool descriptor_covers(unsigned types) {
    return !types ||
           (types == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !settings()->driver_exports);
}

static struct flock lock_of(uint64_t id, short type) {
    return (struct flock){.l_type = type, .l_start = (off_t)id, .l_len = 1};
}

static bool open_file(const struct ipc_handle *ipc_handle) {
    if (file >= 0)
        return true;
    int fd = memfd_create("gpusnap-export", MFD_CLOEXEC);
    if (pwrite(fd, ipc_handle, sizeof *ipc_handle, 0) != sizeof *ipc_handle)
        close_pointed(&fd);
    return (file = fd) >= 0;
}

CUresult descriptor_make(const struct ipc_handle *ipc_handle, int *ret_fd) {
    char path[48];
    struct flock lock = lock_of(ipc_handle->id, F_RDLCK);
    if (!open_file(ipc_handle))
        return CUDA_ERROR_OPERATING_SYSTEM;
    (void)snprintf(path, sizeof path, "/proc/thread-self/fd/%d", file);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (lseek(fd, lock.l_start, SEEK_SET) < 0 || fcntl(fd, F_OFD_SETLK, &lock) < 0) {
        close_pointed(&fd);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    *ret_fd = fd;
    return CUDA_SUCCESS;
}

/* Only a file in memory has seals, so no device is read. */
bool descriptor_read(int fd, struct ipc_handle *ret_handle) {
    if (fcntl(fd, F_GET_SEALS) < 0 || pread_all(fd, ret_handle, sizeof *ret_handle, 0) != 0)
        return false;
    ret_handle->id = (uint64_t)lseek(fd, 0, SEEK_CUR);
    return ret_handle->kind == IPC_HANDLE_PHYSICAL;
}

bool descriptor_is_open(uint64_t id) {
    struct flock lock = lock_of(id, F_WRLCK);
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}
