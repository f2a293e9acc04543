#include "tests/driver/node.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/driver/core.h"

/* Since Linux 5.8 anyone may make the character device 0:0, which has no driver behind it. */
static int open_device(void) {
    char path[64];
    (void)snprintf(path, sizeof path, "/dev/shm/simcuda-nvidiactl-%u", getuid());
    (void)mknod(path, S_IFCHR | 0600, 0);
    return open(path, O_PATH | O_CLOEXEC);
}

/* That device cannot be mapped, but a TCP socket can, with no address and no peer. */
void node_open(struct node *ret_node) {
    ret_node->device = open_device();
    AUTO_CLOSE int mappable = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ret_node->mapping = mmap(NULL, PAGE_BYTES, PROT_READ, MAP_SHARED, mappable, 0);
    (void)madvise(ret_node->mapping, PAGE_BYTES, MADV_DONTFORK);
}

void node_close(struct node *node) {
    close_pointed(&node->device);
    if (node->mapping != MAP_FAILED)
        munmap(node->mapping, PAGE_BYTES);
    node->mapping = MAP_FAILED;
}

void node_listen(void) {
    struct stat pid_namespace = {0};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)stat("/proc/self/ns/pid", &pid_namespace);
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "cuda-uvmfd-%lu-%d",
                          pid_namespace.st_ino, getpid());
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + length + 2;
    if (bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, 1) < 0)
        close_pointed(&fd);
}
