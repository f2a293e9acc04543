#include "tools/snapctl/process/wait_until_ready.h"

#include <errno.h>
#include <netdb.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/progress.h"

#define SCHEME "http://"
#define PAUSE_MS 50

struct url {
    char authority[NI_MAXHOST], host[NI_MAXHOST], port[8];
    const char *path;
};

static int parse(const char *text, struct url *url) {
    const char *start = text + (strncasecmp(text, SCHEME, strlen(SCHEME)) ? 0 : strlen(SCHEME));
    size_t length = strcspn(start, "/?#");
    *url = (struct url){.port = "80", .path = start + length};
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
        strpbrk(start, " \t\r\n"))
        return fail(OUTCOME_USAGE, "'%s' is not a URL such as http://localhost:8000/health", text);
    return 0;
}

int ready_check_url(const char *url) {
    return parse(url, &(struct url){0});
}

/* Reads the whole answer, so that the server is done with the request before it is dumped. */
static int ask_at(const struct addrinfo *address, const struct url *url, uint64_t left_ms) {
    struct timeval timeout = {(time_t)(left_ms / 1000), (suseconds_t)(left_ms % 1000 * 1000 + 1)};
    AUTO_FREE char *request = text_format(
        "GET %s%.*s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n",
        *url->path == '/' ? "" : "/", (int)strcspn(url->path, "#"), url->path, url->authority);
    AUTO_CLOSE int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    char head[sizeof "HTTP/1.1 200"] = "", rest[4096];
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) < 0 ||
        connect(fd, address->ai_addr, address->ai_addrlen) < 0 ||
        send(fd, request, strlen(request), MSG_NOSIGNAL) < 0 ||
        recv(fd, head, sizeof head - 1, MSG_WAITALL) < 0)
        return fail(OUTCOME_RETRY, "%s", errno == EAGAIN ? "it gave no answer" : strerror(errno));
    uint64_t deadline_ns = monotonic_ns() + left_ms * NS_PER_MS;
    while (recv(fd, rest, sizeof rest, 0) > 0 && monotonic_ns() < deadline_ns)
        continue;
    if (!text_starts_with(head, "HTTP/"))
        return fail(OUTCOME_RETRY, "its answer is not HTTP");
    const char *status = head + strlen("HTTP/1.1 ");
    return *status == '2' ? 0 : fail(OUTCOME_RETRY, "its status is %s", status);
}

static int ask(const struct url *url, uint64_t left_ms) {
    struct addrinfo *found;
    int error =
        getaddrinfo(url->host, url->port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return fail(OUTCOME_RETRY, "%s", gai_strerror(error));
    int result = -OUTCOME_RETRY;
    for (const struct addrinfo *address = found; address && result < 0; address = address->ai_next)
        result = ask_at(address, url, left_ms);
    freeaddrinfo(found);
    return result;
}

int ready_await(const char *url, pid_t pid, uint64_t timeout_ms) {
    struct url parts;
    TRY(parse(url, &parts));
    for (uint64_t start_ns = monotonic_ns(), spent_ms = 0;;) {
        struct process process;
        progress_clear();
        TRY(process_read(pid, &process));
        if (process.state == 'Z')
            return fail(OUTCOME_MISSING, "process %d ended before it was ready", pid);
        if (ask(&parts, MAX(timeout_ms - spent_ms, PAUSE_MS)) == 0)
            return 0;
        spent_ms = (monotonic_ns() - start_ns) / NS_PER_MS;
        if (spent_ms >= timeout_ms)
            return fail(OUTCOME_RETRY, "timed out: %s is not ready (%s); --timeout waits longer",
                        url, failure_text());
        progress_show_wait("Waiting until it is ready");
        sleep_ns(PAUSE_MS * NS_PER_MS);
    }
}
