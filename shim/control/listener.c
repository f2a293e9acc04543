#include "shim/control/listener.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/protocol/protocol.h"

#define BACKLOG 64
#define KNOCK_MS 20

static atomic_int listener = -1;
static ino_t inode; /* 0 if it could not be learnt */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool given_up, parked;

static socklen_t own_address(struct sockaddr_un *ret_address) {
    struct stat pid_namespace;
    if (stat("/proc/self/ns/pid", &pid_namespace) < 0)
        return 0;
    return control_address(pid_namespace.st_ino, getpid(), ret_address);
}

static void keep(int fd) {
    struct stat identity = {0};
    (void)fstat(fd, &identity);
    inode = identity.st_ino;
    listener = fd;
}

int listener_open(void) {
    struct sockaddr_un address;
    socklen_t size = own_address(&address);
    if (!size)
        return fail_errno(errno, "cannot read /proc/self/ns/pid");
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, BACKLOG) < 0)
        return fail_errno(errno, "cannot listen on @%s", address.sun_path + 1);
    keep(fd);
    fd = -1;
    return 0;
}

/* A program that closes all its descriptors may reuse our number for a socket of its own. */
static bool still_listening(void) {
    struct stat identity;
    return fstat(listener, &identity) == 0 && S_ISSOCK(identity.st_mode) &&
           (identity.st_ino == inode || !inode);
}

static void wait_while_given_up(void) {
    LOCK_SCOPE(&lock);
    for (parked = given_up; given_up;) {
        pthread_cond_broadcast(&changed);
        pthread_cond_wait(&changed, &lock);
    }
    parked = false;
}

int listener_accept(void) {
    wait_while_given_up();
    if (!still_listening() && listener_open() < 0)
        return -1;
    return accept4(listener, NULL, NULL, SOCK_CLOEXEC);
}

/* Only a client brings a thread out of accept(). */
static void knock(void) {
    struct sockaddr_un address;
    socklen_t size = own_address(&address);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    (void)connect(fd, (struct sockaddr *)&address, size);
}

int listener_give_up(void) {
    LOCK_SCOPE(&lock);
    given_up = true;
    for (int waited_ms = 0; !parked; waited_ms += KNOCK_MS) {
        if (waited_ms > CONTROL_SILENCE_MS)
            return -1;
        knock();
        struct timespec until = realtime_after_ms(KNOCK_MS);
        (void)pthread_cond_timedwait(&changed, &lock, &until);
    }
    return still_listening() ? atomic_exchange(&listener, -1) : -1;
}

void listener_take_back(int fd) {
    LOCK_SCOPE(&lock);
    if (fd >= 0)
        keep(fd);
    else if (parked && !still_listening())
        (void)listener_open(); /* the accepting thread tries again */
    given_up = false;
    pthread_cond_broadcast(&changed);
}

void listener_close_in_child(void) {
    if (still_listening())
        (void)close(listener);
    listener = -1;
}
