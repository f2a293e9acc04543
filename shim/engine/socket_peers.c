#include "shim/engine/socket_peers.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/util.h"

static struct endpoint read_end(int fd, bool is_peers) {
    union ip_address name = {.v6 = {0}};
    socklen_t size = sizeof name;
    (void)(is_peers ? getpeername(fd, &name.any, &size) : getsockname(fd, &name.any, &size));
    return endpoint_of(&name);
}

bool socket_joins_ranks(int fd, unsigned first_port, struct endpoint *ret_own,
                        struct endpoint *ret_peer) {
    *ret_own = read_end(fd, false);
    if (ret_own->port < first_port)
        return false;
    *ret_peer = read_end(fd, true);
    return ret_peer->port >= first_port;
}

static unsigned first_local_port(void) {
    char text[32] = "";
    AUTO_CLOSE int fd = open("/proc/sys/net/ipv4/ip_local_port_range", O_RDONLY | O_CLOEXEC);
    return read(fd, text, sizeof text - 1) > 0
               ? (unsigned)MIN(strtoul(text, NULL, 10), FIRST_EPHEMERAL_PORT)
               : FIRST_EPHEMERAL_PORT;
}

/* Steps to the next socket in a folder of descriptors, and returns whether there is one. */
static bool next_socket(DIR *folder, int *ret_fd, uint32_t *ret_inode) {
    static const char start[] = "socket:[";
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): our own stream */
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char target[32] = "";
        (void)!readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1);
        if (text_starts_with(target, start)) {
            *ret_fd = (int)strtol(entry->d_name, NULL, 10);
            *ret_inode = (uint32_t)strtoul(target + strlen(start), NULL, 10);
            return true;
        }
    }
    return false;
}

static void closedir_pointed(DIR **folder) {
    if (*folder)
        (void)closedir(*folder);
}

/* 0 if it is not on this host. The kernel looks a mapped address up among those of IPv4. */
static uint32_t inode_of_far_end(int netlink, const struct endpoint *own,
                                 const struct endpoint *peer) {
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0},
                 {.sdiag_family = AF_INET6,
                  .sdiag_protocol = IPPROTO_TCP,
                  .id = {.idiag_sport = htons(peer->port),
                         .idiag_dport = htons(own->port),
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } reply;
    memcpy(request.body.id.idiag_src, &peer->host, sizeof peer->host);
    memcpy(request.body.id.idiag_dst, &own->host, sizeof own->host);
    bool is_found = send(netlink, &request, sizeof request, 0) > 0 &&
                    recv(netlink, &reply, sizeof reply, MSG_DONTWAIT) == sizeof reply &&
                    reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
    return is_found ? reply.body.idiag_inode : 0;
}

bool socket_listens_at(const struct endpoint *end) {
    AUTO_CLOSE int netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    return inode_of_far_end(netlink, &(struct endpoint){end->host, 0}, end) != 0;
}

struct far_ends {
    uint32_t *inodes; /* sorted */
    size_t count, capacity;
};

static void far_ends_free(struct far_ends *ends) {
    free(ends->inodes);
}

static int compare_inodes(const void *first, const void *second) {
    uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;
    return (a > b) - (a < b);
}

static int list_far_ends(struct far_ends *ends) {
    unsigned first_port = first_local_port();
    CLEANUP(closedir_pointed) DIR *folder = opendir("/proc/thread-self/fd");
    if (!folder)
        return fail_errno(errno, "cannot list its connections");
    AUTO_CLOSE int netlink = -1;
    int fd;
    for (uint32_t inode; next_socket(folder, &fd, &inode);) {
        struct endpoint own, peer;
        if (!socket_joins_ranks(fd, first_port, &own, &peer))
            continue;
        if (netlink < 0)
            netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
        if (netlink < 0 && (errno == EMFILE || errno == ENFILE))
            return fail_errno(errno, "cannot follow its connections");
        TRY(array_reserve(&ends->inodes, &ends->capacity, ends->count + 1, sizeof *ends->inodes));
        ends->inodes[ends->count] = inode_of_far_end(netlink, &own, &peer);
        ends->count += ends->inodes[ends->count] != 0;
    }
    if (ends->count)
        qsort(ends->inodes, ends->count, sizeof *ends->inodes, compare_inodes);
    return 0;
}

static bool has_far_end(pid_t pid, const struct far_ends *ends) {
    char path[32];
    (void)snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    CLEANUP(closedir_pointed) DIR *folder = opendir(path);
    int fd;
    for (uint32_t inode; next_socket(folder, &fd, &inode);)
        if (bsearch(&inode, ends->inodes, ends->count, sizeof inode, compare_inodes))
            return true;
    return false;
}

/* The names of the control sockets tell which processes have started CUDA under the library. */
static int add_owners(struct ranks *ranks, const struct far_ends *ends) {
    struct stat pid_namespace;
    struct sockaddr_un address;
    FILE *sockets = stat("/proc/self/ns/pid", &pid_namespace) < 0
                        ? NULL
                        : fopen("/proc/thread-self/net/unix", "re");
    if (!sockets)
        return fail_errno(errno, "cannot look for the other processes of its job");
    (void)control_address(pid_namespace.st_ino, 0, &address);
    char *start = address.sun_path + 1, line[256];
    strrchr(start, '/')[1] = '\0';
    int result = 0;
    while (result == 0 && fgets(line, sizeof line, sockets)) {
        const char *name = strstr(line, start);
        pid_t pid = name ? (pid_t)strtol(name + strlen(start), NULL, 10) : 0;
        if (pid > 0 && pid != getpid() && !ranks_have(ranks, pid) && has_far_end(pid, ends))
            result = ranks_add(ranks, pid);
    }
    (void)fclose(sockets);
    return result;
}

int socket_peers_add(struct ranks *ranks) {
    CLEANUP(far_ends_free) struct far_ends ends = {0};
    TRY(list_far_ends(&ends));
    return ends.count ? add_owners(ranks, &ends) : 0;
}
