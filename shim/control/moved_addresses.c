#include "shim/control/moved_addresses.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/protocol/address_move.h"
#include "shim/core/errno_cancel_guard.h"
#include "shim/engine/socket_peers.h"

#define EXPORT UNSANITIZED __attribute__((visibility("default")))
#define BINDING_TRIES 100

/* The definition that ours stands in front of. Another library's constructor may need it first. */
UNSANITIZED static void *find(void *_Atomic *next, const char *name) {
    if (!*next)
        *next = dlsym(RTLD_NEXT, name);
    return *next;
}

#define NEXT(name) ((__typeof__(name) *)find(&next_##name, #name))
static void *_Atomic next_bind, *_Atomic next_connect, *_Atomic next_sendto, *_Atomic next_sendmsg;
static void *_Atomic next_unlink, *_Atomic next_unlinkat, *_Atomic next_remove;

/* NULL unless something has moved. One that is replaced stays, as a thread may be reading it. */
static const struct address_moves *_Atomic current;

static void read_moves(void) {
    PRESERVE_THREAD_STATE();
    AUTO_CLOSE int fd = open(ADDRESS_MOVES_FILE, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return;
    size_t size = (size_t)status.st_size;
    struct address_moves *moves = mmap(NULL, sizeof *moves + size, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (moves == MAP_FAILED || pread_all(fd, moves + 1, size, 0) != 0)
        return;
    *moves = (struct address_moves){(void *)(moves + 1), size / sizeof *moves->items};
    for (size_t i = 0; i < moves->count; i++)
        if (address_move_changes(&moves->items[i]))
            current = moves;
}

/* Every thread gets the signal, so that none runs before the moves have been read. Several may read
 * them at once, since a lock could be held while a thread that has gone on forks. */
void moved_addresses_on_signal(const siginfo_t *info) {
    static atomic_int last_restore;
    if (last_restore != info->si_errno)
        read_moves();
    last_restore = info->si_errno;
}

/* Other libraries' constructors run before ours. */
UNSANITIZED static bool have_moved(void) {
    static atomic_bool has_read;
    if (!has_read) {
        read_moves();
        has_read = true;
    }
    return current;
}

/* dlsym is not safe in a signal handler. */
__attribute__((constructor)) static void start(void) {
    (void)NEXT(bind), (void)NEXT(connect), (void)NEXT(sendto), (void)NEXT(sendmsg);
    (void)NEXT(unlink), (void)NEXT(unlinkat), (void)NEXT(remove);
    (void)have_moved();
}

/* Of at most a page. The kernel reads the mask before it refuses the request. Seccomp filters allow
 * this call, as many do not allow the one behind read_if_mapped(). */
static bool is_readable(const void *start, size_t size) {
    const uintptr_t ends[] = {(uintptr_t)start, (uintptr_t)start + size - 1};
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (syscall(SYS_rt_sigprocmask, -1, ends[i] - ends[i] % sizeof(uint64_t), NULL,
                    sizeof(uint64_t)) == 0 ||
            errno == EFAULT)
            return false;
    return true;
}

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool stat_parent(int folder, const char *path, struct stat *ret_status) {
    char parent[SOCKET_PATH_BYTES];
    size_t length = (size_t)(last_part(path) - path);
    if (length + sizeof "." > sizeof parent)
        return false;
    memcpy(mempcpy(parent, path, length), ".", sizeof ".");
    return fstatat(folder, parent, ret_status, 0) == 0;
}

/* It may be spelled otherwise: relative to a folder, or through a link. */
static bool is_same_path(int folder, const char *path, const char *known) {
    struct stat ours, theirs;
    return strcmp(path, known) == 0 ||
           (*known == '/' && strcmp(last_part(path), last_part(known)) == 0 &&
            stat_parent(folder, path, &ours) && stat_parent(AT_FDCWD, known, &theirs) &&
            ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino);
}

/* `kind` is '/' for a file, and '@' for an abstract name. NULL if it has not moved. */
static const char *new_path(const struct address_moves *moves, char kind, int folder,
                            const char *path) {
    for (const struct address_move *it = moves->items; it < moves->items + moves->count; it++)
        if (*it->from_path == kind && is_same_path(folder, path, it->from_path))
            return address_move_changes(it) ? it->to_path : NULL;
    return NULL;
}

union address {
    struct sockaddr any;
    struct sockaddr_un path;
    struct sockaddr_storage storage;
};

/* The route to one of this host's addresses starts there; for a secondary one in IPv4, only from a
 * socket that is bound to it. Connecting sends nothing. */
static bool is_local(struct in6_addr host, const union address *like) {
    bool is_v4 = IN6_IS_ADDR_V4MAPPED(&host);
    if (is_v4 && host.s6_addr[12] == IN_LOOPBACKNET)
        return true;
    union address address = is_v4 ? (union address){.storage.ss_family = AF_INET} : *like;
    socklen_t size = address_set(&address, (struct endpoint){host, 0});
    AUTO_CLOSE int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (is_v4 && !IN_MULTICAST(ntohl(host.s6_addr32[3])))
        (void)NEXT(bind)(fd, &address.any, size);
    (void)address_set(&address, (struct endpoint){host, 1});
    return NEXT(connect)(fd, &address.any, size) == 0 &&
           getsockname(fd, &address.any, &size) == 0 &&
           endpoints_are_equal((struct endpoint){endpoint_of(&address).host, 0},
                               (struct endpoint){host, 0});
}

static int type_of(int fd) {
    int type = 0;
    (void)getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return type;
}

/* The same port on another host, or on another address of this one, is someone else's. */
static const struct address_move *find_listener(const struct address_moves *moves, int fd,
                                                struct endpoint asked, const union address *like) {
    for (const struct address_move *it = moves->items; it < moves->items + moves->count; it++)
        if (asked.port && it->from.port == asked.port && it->type == type_of(fd) &&
            (host_is_any(&asked.host) || endpoints_are_equal(it->from, asked) ||
             (endpoint_covers(it->from, asked) && is_local(asked.host, like))))
            return it;
    return NULL;
}

/* The old host may still have services of its own. So apart from the dump's listeners, a connection
 * follows only to an ephemeral port that someone here listens on, as a rank's new one is. */
static void move_endpoint(const struct address_moves *moves, int fd, union address *address,
                          bool binds) {
    struct endpoint asked = endpoint_of(address);
    struct endpoint here = {address_moves_host(moves, asked.host), asked.port};
    const struct address_move *listener = find_listener(moves, fd, here, address);
    if (listener)
        here.port = listener->to.port;
    if (listener && host_is_any(&listener->from.host) && !host_is_any(&listener->to.host)) {
        if (IN6_IS_ADDR_V4MAPPED(&here.host))
            here.host = ipv4_mapped(htonl(INADDR_LOOPBACK));
        else if (!IN6_IS_ADDR_V4MAPPED(&listener->from.host))
            here.host = listener->to.host;
    }
    if (listener || binds ||
        (!endpoints_are_equal(asked, here) && here.port >= FIRST_EPHEMERAL_PORT &&
         type_of(fd) == SOCK_STREAM && socket_listens_at(&here)))
        (void)address_set(address, here);
}

/* Gives the address to use, which may lie in `room`. A bad one is left for the kernel to refuse. */
static const struct sockaddr *moved(int fd, const struct sockaddr *address, socklen_t *size,
                                    union address *room, bool binds) {
    const struct address_moves *moves = current;
    if (!address || *size <= sizeof(sa_family_t) || *size > sizeof *room)
        return address;
    PRESERVE_THREAD_STATE();
    if (!is_readable(address, *size))
        return address;
    *room = (union address){.storage = {0}};
    memcpy(room, address, *size);
    if (room->any.sa_family == AF_UNIX) {
        char text[SOCKET_PATH_BYTES];
        socket_path_text(room->path.sun_path, MIN(*size, sizeof room->path) - sizeof(sa_family_t),
                         text);
        const char *path = new_path(moves, *room->path.sun_path ? '/' : '@', AT_FDCWD, text);
        if (path)
            *size = socket_path_address(path, &room->path);
    } else if (room->any.sa_family == AF_INET || room->any.sa_family == AF_INET6) {
        move_endpoint(moves, fd, room, binds);
    }
    return &room->any;
}

/* The kernel may choose a port that has moved, and connections to it would then go elsewhere. A
 * listener that is disconnected gives up a port that it did not ask for. */
static bool drop_remembered_port(int fd) {
    union address own = {.storage = {0}};
    (void)getsockname(fd, &own.any, &(socklen_t){sizeof own});
    uint16_t port = endpoint_of(&own).port;
    if (address_moves_port(current, type_of(fd), port) == port)
        return false;
    PRESERVE_THREAD_STATE();
    (void)listen(fd, 0);
    return NEXT(connect)(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof own.any) == 0;
}

EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
    if (!have_moved())
        return NEXT(bind)(fd, address, size);
    union address room;
    const struct sockaddr *place = moved(fd, address.__sockaddr__, &size, &room, true);
    for (unsigned tries = 0;; tries++) {
        int result = NEXT(bind)(fd, place, size);
        if (result < 0 || endpoint_of(place).port || tries == BINDING_TRIES ||
            !drop_remembered_port(fd))
            return result;
    }
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
    union address room;
    const struct sockaddr *place = address.__sockaddr__;
    if (have_moved())
        place = moved(fd, place, &size, &room, false);
    return NEXT(connect)(fd, place, size);
}

EXPORT ssize_t sendto(int fd, const void *data, size_t length, int flags,
                      __CONST_SOCKADDR_ARG address, socklen_t size) {
    union address room;
    const struct sockaddr *place = address.__sockaddr__;
    if (have_moved())
        place = moved(fd, place, &size, &room, false);
    return NEXT(sendto)(fd, data, length, flags, place, size);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    if (!have_moved() || !message || !message->msg_name)
        return NEXT(sendmsg)(fd, message, flags);
    union address room;
    struct msghdr copy = *message;
    copy.msg_name = (void *)moved(fd, copy.msg_name, &copy.msg_namelen, &room, false);
    return NEXT(sendmsg)(fd, &copy, flags);
}

/* What is at the old path belongs to the original, or to another copy. */
static const char *moved_file(int folder, const char *path) {
    PRESERVE_THREAD_STATE();
    return is_readable(path, 1) ? new_path(current, '/', folder, path) ?: path : path;
}

EXPORT int unlink(const char *path) {
    return NEXT(unlink)(have_moved() ? moved_file(AT_FDCWD, path) : path);
}

EXPORT int unlinkat(int folder, const char *path, int flags) {
    return NEXT(unlinkat)(folder, have_moved() ? moved_file(folder, path) : path, flags);
}

EXPORT int remove(const char *path) {
    return NEXT(remove)(have_moved() ? moved_file(AT_FDCWD, path) : path);
}
