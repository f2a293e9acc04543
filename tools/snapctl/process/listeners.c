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

static json_t *describe_path(const struct file_ref *file_ref, const struct sockaddr_un *address) {
    pid_t pid = file_ref->process->pid;
    char folder[PATH_MAX] = "";
    AUTO_FREE char *link = text_format("/proc/%d/cwd", pid);
    bool relative = *address->sun_path != '/' && readlink(link, folder, sizeof folder - 1) > 0;
    AUTO_FREE char *path = text_format("%s%s%.*s", folder, relative ? "/" : "",
                                       (int)sizeof address->sun_path, address->sun_path);
    AUTO_FREE char *inside = text_format("/proc/%d/root%s", pid, path);
    struct stat status;
    if (stat(inside, &status) < 0 || stat(dirname(inside), &status) < 0)
        return NULL;
    json_t *entry = json_pack("{soso}", "path", path_json(path), "mode",
                              json_count(status.st_mode & ACCESSPERMS));
    owner_describe(file_ref->process, NULL, entry);
    return entry;
}

static json_t *describe(const struct file_ref *file_ref) {
    AUTO_CLOSE int fd = file_ref_borrow(file_ref);
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    bool listens = file_ref_socket_option(file_ref, SO_ACCEPTCONN) > 0;
    if (getsockname(fd, (struct sockaddr *)&address, &size) < 0)
        return NULL;
    if (address.ss_family == AF_UNIX && *((struct sockaddr_un *)&address)->sun_path &&
        (listens || file_ref_socket_option(file_ref, SO_TYPE) == SOCK_DGRAM))
        return describe_path(file_ref, (struct sockaddr_un *)&address);

    char host[NI_MAXHOST], port[NI_MAXSERV];
    int only_v6 = 0;
    if (address.ss_family == AF_UNIX || !listens ||
        file_ref_socket_option(file_ref, SO_REUSEPORT) > 0 ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        return NULL;
    (void)getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &(socklen_t){sizeof only_v6});
    return json_pack("{sssssb}", "host", host, "port", port, "only_v6", only_v6);
}

json_t *listeners_list(const struct tree *tree) {
    json_t *section = json_array();
    for (const struct file_ref *file_ref = tree->file_refs; file_ref < tree_end(tree); file_ref++)
        if (file_ref->fd >= 0 && S_ISSOCK(file_ref->status.stx_mode))
            json_add(section, describe(file_ref));
    return section;
}

static int check_port(const json_t *entry) {
    const char *host = json_string_value(json_object_get(entry, "host"));
    const char *port = json_string_value(json_object_get(entry, "port"));
    int only_v6 = json_is_true(json_object_get(entry, "only_v6"));
    struct addrinfo *found,
        hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    if (!host || !port || getaddrinfo(host, port, &hints, &found))
        return 0;
    AUTO_CLOSE int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, sizeof only_v6);
    bool in_use = bind(fd, found->ai_addr, found->ai_addrlen) < 0 && errno == EADDRINUSE;
    freeaddrinfo(found);
    return in_use ? fail(OUTCOME_REFUSED,
                         "the process listens on port %s of %s, " IN_USE
                         ", or restore in another network namespace. A connection that has just "
                         "closed can also hold a port, for a minute",
                         port, host)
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

static int prepare_path(const json_t *entry, char *path) {
    if (!is_free(path))
        return fail(OUTCOME_REFUSED,
                    "the process listens on %s, " IN_USE ", or restore in another container", path);
    AS_OWNER_OF(entry);
    const char *folder = dirname(path);
    make_parents(folder);
    (void)mkdir(folder, (mode_t)json_number(entry, "mode"));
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

int listeners_prepare(const json_t *section) {
    raise_loopback();
    for (size_t i = 0; i < json_array_size(section); i++) {
        const json_t *entry = json_array_get(section, i);
        AUTO_FREE char *path = path_from_json(json_object_get(entry, "path"));
        TRY(path ? prepare_path(entry, path) : check_port(entry));
    }
    return 0;
}
