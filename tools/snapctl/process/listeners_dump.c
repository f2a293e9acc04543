#include <libgen.h>
#include <linux/openat2.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/interfaces.h"
#include "tools/snapctl/process/listener_uses.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/snapshot/metadata.h"

#define FILE_OF_SOCKET SIOCPROTOPRIVATE /* SIOCUNIXFILE, whose header clashes with glibc's */

static json_t *describe_path(const struct file_ref *ref, const struct sockaddr_un *address,
                             size_t size, int type) {
    pid_t pid = ref->process->pid;
    const char *name = address->sun_path;
    AUTO_FREE char *path = socket_path_of(pid, address, size);
    if (*name ? access(process_path(pid, "root%s", path).text, F_OK) < 0
              : !*path || text_starts_with(path + 1, DRIVERS_SOCKET))
        return NULL; /* each copy gets the driver's anew */
    size_t padding = *name ? 0 : size - sizeof(sa_family_t) - strlen(path);
    json_t *json =
        must(json_pack("{so si sI}", "path", path_json(path), "type", type, "padding", padding));
    owner_describe(ref->process, NULL, json);
    struct statx status;
    if (*name && statx(AT_FDCWD, process_path(pid, "root%s", dirname(path)).text, 0,
                       STATX_BASIC_STATS, &status) == 0)
        permissions_describe(ref->process, path, &status, json);
    return json;
}

/* A copy's connections are closed, so their addresses do not matter. */
static json_t *describe(const struct file_ref *ref, const struct ifaddrs *interfaces) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    union {
        struct sockaddr_storage storage;
        union ip_address ip;
    } name = {0};
    struct sockaddr_storage peer;
    struct sockaddr *address = &name.ip.any;
    socklen_t size = sizeof name;
    int type = file_ref_socket_option(ref, SO_TYPE), only_v6 = 0;
    if (getsockname(fd, address, &size) < 0 ||
        (type != SOCK_DGRAM &&
         getsockopt(fd, SOL_SOCKET, SO_PEERNAME, &peer, &(socklen_t){sizeof peer.ss_family}) == 0))
        return NULL;
    if (address->sa_family == AF_UNIX)
        return describe_path(ref, (struct sockaddr_un *)address, size, type);

    char host[NI_MAXHOST], port[NI_MAXSERV], device[IFNAMSIZ] = "";
    if (getnameinfo(address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return NULL;
    host[strcspn(host, "%")] = '\0';
    char peer_host[NI_MAXHOST] = "";
    if (getpeername(fd, (struct sockaddr *)&peer, &size) == 0)
        (void)getnameinfo((struct sockaddr *)&peer, size, peer_host, sizeof peer_host, NULL, 0,
                          NI_NUMERICHOST);
    (void)getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &(socklen_t){sizeof only_v6});
    (void)getsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device, &(socklen_t){sizeof device});
    bool shares_port = file_ref_socket_option(ref, SO_REUSEPORT) > 0 ||
                       (type != SOCK_STREAM && file_ref_socket_option(ref, SO_REUSEADDR) > 0);
    struct in6_addr own = endpoint_of(address).host;
    return json_pack("{ss ss sb si sb ss* ss* ss*}", "host", host, "port", port, "only_v6", only_v6,
                     "type", type, "shares_port", shares_port, "interface",
                     interface_with(interfaces, &own), "device", *device ? device : NULL, "peer",
                     *peer_host ? peer_host : NULL);
}

/* Its path, if its user could not have bound that; or else NULL. */
static json_t *path_bound_by_root(const struct file_ref *ref) {
    struct sockaddr_un address = {0};
    socklen_t size = sizeof address;
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    if (getsockname(fd, (struct sockaddr *)&address, &size) < 0 || address.sun_family != AF_UNIX ||
        !*address.sun_path)
        return NULL;
    AUTO_FREE char *path = socket_path_of(ref->process->pid, &address, size);
    if (ref->process->uid == 0)
        return path_json(path);
    AUTO_CLOSE int file = ioctl(fd, FILE_OF_SOCKET);
    AUTO_CLOSE int root = open(process_path(ref->process->pid, "root").text, O_PATH | O_CLOEXEC);
    struct open_how how = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT};
    AUTO_CLOSE int named = (int)syscall(SYS_openat2, root, path, &how, sizeof how);
    return !owner_can_swap(ref->process, path) &&
                   is_same_file(descriptor_path(file).text, descriptor_path(named).text)
               ? path_json(path)
               : NULL;
}

int listeners_dump(const struct tree *tree, uint16_t ready_port, json_t *metadata) {
    AUTO_INTERFACES struct ifaddrs *interfaces = interfaces_read(tree->processes.items->pid);
    json_t *section = json_array();
    AUTO_JSON json_t *seen = json_object(); /* forked workers have them all too */
    json_t *roots = json_array();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        struct short_text inode = number_text(ref->status.stx_ino);
        if (ref->fd < 0 || !S_ISSOCK(ref->status.stx_mode) || json_object_get(seen, inode.text))
            continue;
        json_put(seen, inode.text, json_true());
        json_add(section, describe(ref, interfaces));
        json_add(roots, path_bound_by_root(ref));
    }
    json_put(metadata, "bound_by_root", roots);
    json_put(metadata, "addresses", section);
    CLEANUP(address_moves_free) struct address_moves moves = {0};
    TRY(address_moves_dump(tree->processes.items->pid, &moves, metadata));
    return listener_uses_dump(tree, &moves, ready_port, metadata);
}
