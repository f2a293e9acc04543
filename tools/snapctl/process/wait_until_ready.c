#include "tools/snapctl/process/wait_until_ready.h"

#include <errno.h>
#include <netdb.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/process/socket_owner.h"
#include "tools/snapctl/process/tree.h"

#define PAUSE_MS 50
#define ACCEPT_POLL_MS 5
#define ACCEPT_PATIENCE_MS 1000

struct url {
    char authority[NI_MAXHOST], host[NI_MAXHOST], port[8];
    const char *path;
    bool is_http;
};

static const char *skip_scheme(const char *text, const char *scheme) {
    return strncasecmp(text, scheme, strlen(scheme)) ? NULL : text + strlen(scheme);
}

static int parse(const char *text, struct url *url) {
    const char *tcp = skip_scheme(text, "tcp://");
    const char *start = tcp ?: skip_scheme(text, "http://") ?: text;
    const char *digits = start + (*start == ':');
    bool is_port = *digits && !digits[strspn(digits, "0123456789")] && (tcp || start == text);
    size_t length = strcspn(start, "/?#");
    *url = (struct url){.port = "80", .path = start + length, .is_http = !tcp && !is_port};
    if (is_port)
        (void)snprintf(url->authority, sizeof url->authority, "localhost:%s", digits);
    else
        (void)snprintf(url->authority, sizeof url->authority, "%.*s", (int)length, start);

    const char *host = url->authority + (*url->authority == '[');
    size_t host_length = strcspn(host, host == url->authority ? ":" : "]");
    (void)snprintf(url->host, sizeof url->host, "%.*s", (int)host_length, host);
    const char *port = strchr(host + host_length, ':');
    char *end = NULL;
    long number = port ? strtol(port + 1, &end, 10) : 1;
    if (port)
        (void)snprintf(url->port, sizeof url->port, "%hu", (unsigned short)number);
    if (!host_length || number < 1 || number > UINT16_MAX || (end && *end) ||
        strpbrk(start, " \t\r\n") || (tcp && (!port || strlen(url->path) > 1)))
        return fail(OUTCOME_USAGE,
                    "'%s' is not a port, or a URL such as http://localhost:8000/health or "
                    "tcp://localhost:8000",
                    text);
    return 0;
}

int ready_check_url(const char *url) {
    return parse(url, &(struct url){0});
}

uint16_t ready_port(const char *url) {
    struct url parts;
    return parse(url, &parts) < 0 ? 0 : (uint16_t)strtoul(parts.port, NULL, 10);
}

struct new_socket {
    int family, fd, error;
};

static int make_socket(void *context) {
    struct new_socket *made = context;
    made->fd = socket(made->family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    made->error = made->fd < 0 ? errno : 0;
    return 0;
}

/* A socket stays in the network namespace that it was made in. */
static int open_socket_beside(pid_t pid, int family, int *ret_fd) {
    struct new_socket made = {.family = family};
    int error = process_run_in_network(pid, make_socket, &made);
    if (error)
        return fail_errno(-error, "cannot enter its network namespace");
    *ret_fd = made.fd;
    return made.error ? fail_errno(made.error, "cannot make a socket") : 0;
}

/* Only the host's own addresses can be bound. */
static int bind_to_host(int fd, const struct addrinfo *address) {
    struct sockaddr_in6 local = {0}; /* an IPv4 address has its port in the same place */
    memcpy(&local, address->ai_addr, MIN(sizeof local, address->ai_addrlen));
    local.sin6_port = 0;
    if (bind(fd, (struct sockaddr *)&local, address->ai_addrlen) < 0)
        return fail(OUTCOME_RETRY, "that is not an address of the process's host");
    return 0;
}

/* Where a port is shared, the kernel picks a listener for each connection. A server that defers its
 * accept gets the request's first byte. */
static int await_own_accept(pid_t pid, int fd, const char **request) {
    struct socket_owners peer = {0};
    for (unsigned waited_ms = 0; !peer.own && !peer.others && waited_ms < ACCEPT_PATIENCE_MS;
         waited_ms += ACCEPT_POLL_MS) {
        if (waited_ms == 2 * PAUSE_MS)
            *request += send(fd, *request, 1, MSG_NOSIGNAL) == 1;
        sleep_ns(ACCEPT_POLL_MS * NS_PER_MS);
        peer = socket_find_peer(pid, fd);
    }
    return peer.own ? 0
                    : fail(OUTCOME_RETRY, "it shares the port, and did not take the connection");
}

static int fail_to_talk(void) {
    return fail(OUTCOME_RETRY, "%s", errno == EAGAIN ? "it gave no answer" : strerror(errno));
}

/* Reads the whole answer, so that the server is done with the request before it is dumped. */
static int ask_at(const struct addrinfo *address, const struct url *url, pid_t pid,
                  bool shares_port, uint64_t left_ms) {
    AUTO_CLOSE int fd = -1;
    TRY(open_socket_beside(pid, address->ai_family, &fd));
    TRY(bind_to_host(fd, address));
    if (!url->is_http)
        return 0;
    struct timeval timeout = {(time_t)(left_ms / 1000), (suseconds_t)(left_ms % 1000 * 1000 + 1)};
    AUTO_FREE char *request = text_format(
        "GET %s%.*s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n",
        *url->path == '/' ? "" : "/", (int)strcspn(url->path, "#"), url->path, url->authority);
    const char *unsent = request;
    char head[sizeof "HTTP/1.1 200"] = "", rest[4096];
    if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) < 0 ||
        connect(fd, address->ai_addr, address->ai_addrlen) < 0)
        return fail_to_talk();
    if (shares_port)
        TRY(await_own_accept(pid, fd, &unsent));
    if (send(fd, unsent, strlen(unsent), MSG_NOSIGNAL) < 0 ||
        recv(fd, head, sizeof head - 1, MSG_WAITALL) < 0)
        return fail_to_talk();
    uint64_t deadline_ns = monotonic_ns() + left_ms * NS_PER_MS;
    while (recv(fd, rest, sizeof rest, 0) > 0 && monotonic_ns() < deadline_ns)
        continue;
    if (!text_starts_with(head, "HTTP/"))
        return fail(OUTCOME_RETRY, "its answer is not HTTP");
    const char *status = head + strlen("HTTP/1.1 ");
    return *status == '2' ? 0 : fail(OUTCOME_RETRY, "its status is %s", status);
}

static int ask(const struct url *url, pid_t pid, uint64_t left_ms) {
    struct addrinfo *found;
    int error =
        getaddrinfo(url->host, url->port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return fail(OUTCOME_RETRY, "%s", gai_strerror(error));
    int result = fail(OUTCOME_RETRY, "the program does not listen there");
    for (const struct addrinfo *at = found; at && result < 0; at = at->ai_next) {
        struct socket_owners listeners = socket_find_listeners(pid, at->ai_addr);
        if (listeners.own)
            result = ask_at(at, url, pid, listeners.others, left_ms);
        else if (listeners.others)
            failure_set("another program listens there, and this one does not");
    }
    freeaddrinfo(found);
    return result;
}

int ready_await(const char *url, pid_t pid, uint64_t timeout_ms) {
    struct url parts;
    TRY(parse(url, &parts));
    struct process process;
    TRY(process_read(pid, &process));
    for (uint64_t start_ns = monotonic_ns(), spent_ms = 0;;) {
        progress_show_wait("Waiting until it is ready");
        if (process_read(pid, &process) < 0 || process.state == 'Z')
            return fail(OUTCOME_MISSING, "process %d ended before it was ready; see its output",
                        pid);
        if (ask(&parts, tree_root(pid), MAX(timeout_ms - spent_ms, PAUSE_MS)) == 0)
            return 0;
        spent_ms = (monotonic_ns() - start_ns) / NS_PER_MS;
        if (spent_ms >= timeout_ms)
            return fail(OUTCOME_RETRY, "timed out: %s is not ready (%s); --timeout waits longer",
                        url, failure_text());
        sleep_ns(PAUSE_MS * NS_PER_MS);
    }
}
