#include "tools/snapctl/serve/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <strings.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"

#define BLANKS " \t\r\n"
#define DIGITS "0123456789"

static bool is_port(const char *text) {
    return *text && !text[strspn(text, DIGITS)] && strtoul(text, NULL, 10) <= UINT16_MAX;
}

/* The resolver would take 21082, 127.1 and 0x7f000001 for addresses, and 010 for 8. */
static bool is_stray_number(const char *host) {
    struct in_addr address;
    return (inet_aton(host, &address) || (*host && !host[strspn(host, DIGITS ".")])) &&
           inet_pton(AF_INET, host, &address) != 1;
}

/* Cuts the text up. The host is NULL if there is none. */
static bool split(char *text, const char **ret_host, const char **ret_port) {
    text += strspn(text, BLANKS);
    char *end = text + strlen(text);
    while (end > text && strchr(BLANKS "/", end[-1]))
        *--end = '\0';
    bool is_url = strncasecmp(text, "http://", strlen("http://")) == 0;
    char *host = text + (is_url ? strlen("http://") : 0);
    bool bracketed = *host == '[';
    char *rest = strchrnul(host, bracketed ? ']' : ':');
    if (bracketed && !*rest)
        return false;
    if (bracketed) {
        host++;
        *rest++ = '\0';
    }
    if (*rest == ':') {
        *rest = '\0';
        *ret_port = rest + 1;
    } else if (is_url && !*rest) {
        *ret_port = "80";
    } else {
        *ret_port = bracketed ? "" : host;
        host = rest;
    }
    *ret_host = *host ? host : NULL;
    return is_port(*ret_port) && !strpbrk(host, BLANKS "/") && !is_stray_number(host);
}

static void take_family(const struct addrinfo *found, int family, struct addresses *addresses) {
    for (; found && addresses->count < ADDRESSES_MAX; found = found->ai_next) {
        if (found->ai_family != family)
            continue;
        struct address *address = &addresses->items[addresses->count++];
        address->size = found->ai_addrlen;
        memcpy(&address->storage, found->ai_addr, found->ai_addrlen);
    }
}

static int parse_socket_path(const char *option, const char *path,
                             struct addresses *ret_addresses) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof address.sun_path)
        return fail(OUTCOME_USAGE, "%s: the path of a socket has from 1 to %zu bytes", option,
                    sizeof address.sun_path - 1);
    COPY_TEXT(address.sun_path, path);
    *ret_addresses = (struct addresses){.items[0].size = sizeof address, .count = 1};
    memcpy(&ret_addresses->items[0].storage, &address, sizeof address);
    return 0;
}

int addresses_parse(const char *option, const char *text, struct addresses *ret_addresses) {
    const char *path = text_starts_with(text, "unix:") ? text + strlen("unix:") : NULL;
    if (path || *text == '/' || text_starts_with(text, "./") || text_starts_with(text, "../"))
        return parse_socket_path(option, path ?: text, ret_addresses);
    AUTO_FREE char *pieces = must(strdup(text));
    const char *host, *port;
    if (!split(pieces, &host, &port))
        return fail(OUTCOME_USAGE,
                    "%s: '%s' is not an address; try 8080, localhost:8080, [::1]:8080, "
                    "0.0.0.0:8080 or unix:PATH",
                    option, text);
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    int error = getaddrinfo(host, port, &hints, &found);
    if (error)
        return fail(OUTCOME_USAGE, "%s: cannot find the host in '%s': %s", option, text,
                    gai_strerror(error));
    *ret_addresses = (struct addresses){0};
    take_family(found, AF_INET, ret_addresses);
    take_family(found, AF_INET6, ret_addresses);
    freeaddrinfo(found);
    return 0;
}

/* It lies in the same place for both families. */
unsigned address_port(const struct address *address) {
    const struct sockaddr_in *internet = (const struct sockaddr_in *)&address->storage;
    return internet->sin_family == AF_UNIX ? 0 : ntohs(internet->sin_port);
}

bool addresses_are_one(const struct addresses *first, const struct addresses *second) {
    const struct address *address = first->items;
    return first->count && second->count &&
           (address_port(address) || address->storage.ss_family == AF_UNIX) &&
           strcmp(endpoint_text(address).text, endpoint_text(second->items).text) == 0;
}

struct endpoint_text endpoint_text(const struct address *address) {
    struct endpoint_text result = {""};
    char host[INET6_ADDRSTRLEN + 16] = "?";
    bool is_v6 = address->storage.ss_family == AF_INET6;
    if (address->storage.ss_family == AF_UNIX) {
        const char *path = ((const struct sockaddr_un *)&address->storage)->sun_path;
        (void)snprintf(result.text, sizeof result.text, "%s%.107s", *path ? "" : "@",
                       path + !*path);
        return result;
    }
    (void)getnameinfo((const struct sockaddr *)&address->storage, address->size, host, sizeof host,
                      NULL, 0, NI_NUMERICHOST);
    (void)snprintf(result.text, sizeof result.text, "%s%s%s:%u", is_v6 ? "[" : "", host,
                   is_v6 ? "]" : "", address_port(address));
    return result;
}

struct endpoint_text socket_text(int fd) {
    struct address address = {.size = sizeof address.storage};
    (void)getsockname(fd, (struct sockaddr *)&address.storage, &address.size);
    return endpoint_text(&address);
}

/* Connecting a datagram socket tells whether anyone is there, and disturbs no one. */
static void remove_if_unused(const struct address *address) {
    const char *path = ((const struct sockaddr_un *)&address->storage)->sun_path;
    struct stat status;
    if (address->storage.ss_family != AF_UNIX || lstat(path, &status) < 0 ||
        !S_ISSOCK(status.st_mode))
        return;
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (connect(fd, (const struct sockaddr *)&address->storage, address->size) < 0 &&
        errno == ECONNREFUSED)
        (void)unlink(path);
}

void listener_close(struct watch *listener) {
    struct address address = {.size = sizeof address.storage};
    (void)getsockname(listener->fd, (struct sockaddr *)&address.storage, &address.size);
    watch_close(listener);
    remove_if_unused(&address);
}

/* Returns a socket, or a negative errno. */
static int bind_to(const struct address *address) {
    int fd = socket(address->storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
                    bind(fd, (const struct sockaddr *)&address->storage, address->size) < 0))
        close_pointed(&fd);
    return fd < 0 ? -errno : fd;
}

static bool is_elsewhere(int error) {
    return error == EADDRNOTAVAIL || error == EAFNOSUPPORT;
}

static int refuse_elsewhere(const struct addresses *addresses) {
    return fail(OUTCOME_USAGE, "%s is not an address of this host",
                endpoint_text(addresses->items).text);
}

int addresses_listen(const struct addresses *addresses, int *ret_fd) {
    for (size_t i = 0; i < addresses->count; i++) {
        remove_if_unused(&addresses->items[i]);
        int fd = bind_to(&addresses->items[i]);
        if (fd >= 0 && listen(fd, INT_MAX) == 0) {
            *ret_fd = fd;
            return 0;
        }
        int error = fd < 0 ? -fd : errno;
        close_pointed(&fd);
        if (!is_elsewhere(error))
            return fail(
                error == EADDRINUSE ? OUTCOME_REFUSED : OUTCOME_FAILED, "cannot listen on %s: %s%s",
                endpoint_text(&addresses->items[i]).text, strerror(error),
                error == EADDRINUSE ? "; end the program that has it, or give another address"
                : error == EACCES   ? "; give another, such as a port from 1024 up"
                                    : "");
    }
    return refuse_elsewhere(addresses);
}

int addresses_check_free(const struct addresses *addresses) {
    bool any_here = false;
    for (size_t i = 0; i < addresses->count; i++) {
        AUTO_CLOSE int fd = bind_to(&addresses->items[i]);
        any_here |= fd >= 0 || !is_elsewhere(-fd);
        if (fd == -EADDRINUSE)
            return fail(OUTCOME_REFUSED,
                        "%s, where the copy is to listen, is in use, perhaps by the original, "
                        "another copy, --listen or --health",
                        endpoint_text(&addresses->items[i]).text);
    }
    return any_here ? 0 : refuse_elsewhere(addresses);
}
