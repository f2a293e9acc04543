/* CRIU cannot carry an io_uring. libuv opens one for each event loop, whatever UV_USE_IO_URING
 * says, but uses plain epoll on a kernel that has none. So that is what libuv, and only libuv, is
 * told. It asks through libc's syscall(), and is often linked in with no symbols. */
#include <dlfcn.h>
#include <errno.h>
#include <linux/io_uring.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/loaded_libraries.h"
#include "common/base/util.h"

#define SETUP_NO_SQARRAY (1U << 16) /* newer than some headers */

typedef long syscall_function(long number, ...);

UNSANITIZED static syscall_function *next_syscall(void) {
    static syscall_function *_Atomic found;
    if (!found)
        found = (syscall_function *)dlsym(RTLD_NEXT, "syscall");
    return found;
}

/* dlsym is not safe in a signal handler. */
__attribute__((constructor)) static void find_syscall(void) {
    (void)next_syscall();
}

/* It has two: one batches epoll_ctl, and one reads files. */
static bool is_shaped_like_libuvs(unsigned entries, uint64_t parameters) {
    struct io_uring_params asked;
    if (!read_if_mapped(&asked, parameters, sizeof asked))
        return false;
    unsigned flags = asked.flags & ~SETUP_NO_SQARRAY;
    return (entries == 256 && !flags) || (entries == 64 && flags == IORING_SETUP_SQPOLL);
}

static bool is_in_libuv(void *caller) {
    static const char mark[] = "UV_USE_IO_URING";
    static void *_Atomic known;
    struct dl_phdr_info library;
    if (caller == known)
        return true;
    if (!library_at(caller, &library))
        return false;
    for (int i = library.dlpi_phnum; i--;) { /* constants come after the code */
        const Elf64_Phdr *segment = &library.dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R &&
            memmem((void *)(library.dlpi_addr + segment->p_vaddr), segment->p_filesz, mark,
                   sizeof mark)) {
            known = caller;
            return true;
        }
    }
    return false;
}

UNSANITIZED __attribute__((visibility("default"))) long syscall(long number, ...) {
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (size_t i = 0; i < COUNT_OF(a); i++)
        a[i] = va_arg(arguments, long);
    va_end(arguments);
    if (number == SYS_io_uring_setup && is_shaped_like_libuvs((unsigned)a[0], (uint64_t)a[1]) &&
        is_in_libuv(__builtin_return_address(0))) {
        errno = ENOSYS;
        return -1;
    }
    return next_syscall()(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
