#include "tools/snapctl/process/listeners.h"

#include <errno.h>
#include <libgen.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

#define IN_USE "which is in use, perhaps by the original or another copy; end that"

/* A TCP port, or else a Unix socket's path. */
struct listener {
    const char *host, *port;
    int only_v6;
    char *path;
    mode_t mode;   /* of the path's folder */
    json_t *owner; /* for as_user.h */
};

static json_t *listener_to_json(const struct listener *listener) {
    if (!listener->path)
        return json_pack("{ss ss sb}", "host", listener->host, "port", listener->port, "only_v6",
                         listener->only_v6);
    json_t *json = json_pack("{so si}", "path", path_json(listener->path), "mode", listener->mode);
    (void)json_object_update(json, listener->owner);
    return json;
}

static int listener_from_json(json_t *json, struct listener *listener) {
    *listener =
        (struct listener){.path = path_from_json(json_object_get(json, "path")), .owner = json};
    if (listener->path)
        return metadata_unpack(json, "a listener", "{si}", "mode", &listener->mode);
    return metadata_unpack(json, "a listener", "{ss ss sb}", "host", &listener->host, "port",
                           &listener->port, "only_v6", &listener->only_v6);
}

static json_t *describe_path(const struct file_ref *ref, const struct sockaddr_un *address) {
    pid_t pid = ref->process->pid;
    char folder[PATH_MAX] = "";
    bool relative = *address->sun_path != '/' &&
                    readlink(process_path(pid, "cwd").text, folder, sizeof folder - 1) > 0;
    AUTO_FREE char *path = text_format("%s%s%.*s", folder, relative ? "/" : "",
                                       (int)sizeof address->sun_path, address->sun_path);
    AUTO_FREE char *inside = text_format("/proc/%d/root%s", pid, path);
    struct stat status;
    if (stat(inside, &status) < 0 || stat(dirname(inside), &status) < 0)
        return NULL;
    AUTO_JSON json_t *owner = json_object();
    owner_describe(ref->process, NULL, owner);
    return listener_to_json(
        &(struct listener){.path = path, .mode = status.st_mode & ACCESSPERMS, .owner = owner});
}

static json_t *describe(const struct file_ref *ref) {
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    bool listens = file_ref_socket_option(ref, SO_ACCEPTCONN) > 0;
    if (getsockname(fd, (struct sockaddr *)&address, &size) < 0)
        return NULL;
    if (address.ss_family == AF_UNIX && *((struct sockaddr_un *)&address)->sun_path &&
        (listens || file_ref_socket_option(ref, SO_TYPE) == SOCK_DGRAM))
        return describe_path(ref, (struct sockaddr_un *)&address);

    char host[NI_MAXHOST], port[NI_MAXSERV];
    int only_v6 = 0;
    if (address.ss_family == AF_UNIX || !listens || file_ref_socket_option(ref, SO_REUSEPORT) > 0 ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return NULL;
    (void)getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &(socklen_t){sizeof only_v6});
    return listener_to_json(&(struct listener){.host = host, .port = port, .only_v6 = only_v6});
}

void listeners_dump(const struct tree *tree, json_t *metadata) {
    json_t *section = json_array();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->fd >= 0 && S_ISSOCK(ref->status.stx_mode))
            json_add(section, describe(ref));
    json_put(metadata, "addresses", section);
}

static int check_port(const struct listener *listener) {
    struct addrinfo *found,
        hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    if (getaddrinfo(listener->host, listener->port, &hints, &found))
        return 0;
    AUTO_CLOSE int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &listener->only_v6, sizeof(int));
    bool in_use = bind(fd, found->ai_addr, found->ai_addrlen) < 0 && errno == EADDRINUSE;
    freeaddrinfo(found);
    return in_use ? fail(OUTCOME_REFUSED,
                         "the process listens on port %s of %s, " IN_USE
                         ", or restore in another network namespace. A connection that has just "
                         "closed can also hold a port, for a minute",
                         listener->port, listener->host)
                  : 0;
}

/* Connecting a datagram socket tells whether anyone is there, and disturbs no one. */
static bool is_free(const char *path) {
    AUTO_CLOSE int file = open(path, O_PATH | O_CLOEXEC);
    struct stat status;
    if (fstat(file, &status) < 0)
        return true;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", file);
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return S_ISSOCK(status.st_mode) &&
           connect(fd, (struct sockaddr *)&address, sizeof address) < 0 && errno == ECONNREFUSED;
}

static int prepare_path(const struct listener *listener) {
    if (!is_free(listener->path))
        return fail(OUTCOME_REFUSED,
                    "the process listens on %s, " IN_USE ", or restore in another container",
                    listener->path);
    AS_OWNER_OF(listener->owner);
    const char *folder = dirname(listener->path);
    make_parents(folder);
    (void)mkdir(folder, listener->mode);
    return 0;
}

static void raise_loopback(void) {
    AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = {.ifr_name = "lo"};
    if (ioctl(fd, SIOCGIFFLAGS, &request) == 0 && !(request.ifr_flags & IFF_UP)) {
        request.ifr_flags |= IFF_UP;
        (void)ioctl(fd, SIOCSIFFLAGS, &request);
    }
}

static int read_all(const json_t *metadata, bool prepares) {
    const json_t *section = json_object_get(metadata, "addresses");
    for (size_t i = 0; i < json_array_size(section); i++) {
        struct listener listener;
        int result = listener_from_json(json_array_get(section, i), &listener);
        if (result == 0 && prepares)
            result = listener.path ? prepare_path(&listener) : check_port(&listener);
        free(listener.path);
        TRY(result);
    }
    return 0;
}

int listeners_check(const json_t *metadata) {
    return read_all(metadata, false);
}

int listeners_restore(const json_t *metadata) {
    raise_loopback();
    return read_all(metadata, true);
}
