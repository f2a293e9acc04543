/* Preloaded, this lets tests/e2e/power.py look before each sync, rename and deletion. DISK_WATCHER
 * names its abstract socket. BOOT_FILE stands in for the kernel's boot id. */
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/programs/plugins/interpose.h"

/* Says which descriptor is about to be synced, or -1, and waits to be hung up on. */
static void await_look(int synced) {
    const char *name = getenv("DISK_WATCHER");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!name || strlen(name) >= sizeof address.sun_path - 1)
        return;
    char *end = stpcpy(address.sun_path + 1, name);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), message[] = {getpid(), synced};
    if (connect(fd, (struct sockaddr *)&address, (socklen_t)(end - (char *)&address)) == 0 &&
        write(fd, message, sizeof message) > 0)
        (void)!read(fd, message, 1);
    (void)close(fd);
}

EXPORT int fsync(int fd) {
    await_look(fd);
    return 0;
}

EXPORT int renameat(int at, const char *from, int there, const char *to) {
    await_look(-1);
    return NEXT(renameat)(at, from, there, to);
}

EXPORT int unlinkat(int at, const char *path, int flags) {
    await_look(-1);
    return NEXT(unlinkat)(at, path, flags);
}

EXPORT int openat64(int at, const char *path, int flags, ...) {
    const char *boot = getenv("BOOT_FILE");
    if (boot && strcmp(path, "/proc/sys/kernel/random/boot_id") == 0)
        path = boot;
    return NEXT(openat64)(at, path, flags, MODE_AFTER(flags));
}
