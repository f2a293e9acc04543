#include "tests/driver/node.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/driver/core.h"

static int device = -1;
static void *mapping = MAP_FAILED;

/* Since Linux 5.8 anyone may make the character device 0:0, which has no driver behind it. */
static int open_device(void) {
    char path[64];
    (void)snprintf(path, sizeof path, "/dev/shm/simcuda-nvidiactl-%d-%lu", getpid(), realtime_ns());
    if (mknod(path, S_IFCHR | 0600, 0) < 0)
        return -1;
    int fd = open(path, O_PATH | O_CLOEXEC);
    unlink(path);
    return fd;
}

/* That device cannot be mapped, but a TCP socket can, with no address and no peer. */
void node_open(void) {
    device = open_device();
    AUTO_CLOSE int mappable = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    mapping = mmap(NULL, PAGE_BYTES, PROT_READ, MAP_SHARED, mappable, 0);
}

void node_close(void) {
    close_pointed(&device);
    if (mapping != MAP_FAILED)
        munmap(mapping, PAGE_BYTES);
    mapping = MAP_FAILED;
}
