#include "tools/snapctl/serve/http_server.h"

#include <errno.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/serve/prometheus.h"

static void probe_close(struct probe *probe) {
    watch_close(&probe->watch);
    free(TAKE(probe->answer));
    probe->number = 0;
}

static char *make_answer(const struct http_server *server, const char *request) {
    const char *path = strchrnul(request, ' ');
    bool is_scrape =
        text_starts_with(path, " /metrics") && strchr(" ?/", path[strlen(" /metrics")]);
    bool is_well = true;
    AUTO_JSON json_t *document =
        is_scrape ? server->metrics(server->context) : server->health(server->context, &is_well);
    AUTO_FREE char *json = is_scrape ? NULL : must(json_dumps(document, JSON_ENSURE_ASCII));
    AUTO_FREE char *body = is_scrape ? prometheus_text(document) : text_format("%s\n", json);
    return text_format(
        "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\nConnection: close\r\n\r\n%s",
        is_well ? "200 OK" : "503 Service Unavailable",
        is_scrape ? "text/plain; version=0.0.4; charset=utf-8" : "application/json", strlen(body),
        text_starts_with(request, "HEAD ") ? "" : body);
}

/* Returns whether the head of the request has ended. */
static bool take_bytes(struct probe *probe, const char *bytes, size_t size) {
    for (const char *byte = bytes; byte < bytes + size; byte++) {
        if (probe->start_length < sizeof probe->start - 1)
            probe->start[probe->start_length++] = *byte;
        if (*byte == '\n' && !probe->line_length)
            return true;
        probe->line_length = *byte == '\n' ? 0 : probe->line_length + (*byte != '\r');
    }
    return false;
}

/* Afterwards it reads on to the client's end: a close with bytes unread could lose the answer. */
static void send_answer(struct probe *probe) {
    const char *rest = probe->answer + probe->sent_size;
    ssize_t sent = send(probe->watch.fd, rest, strlen(rest), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) {
        probe_close(probe);
        return;
    }
    probe->sent_size += (size_t)MAX(sent, 0);
    bool is_done = !probe->answer[probe->sent_size];
    if (is_done)
        (void)shutdown(probe->watch.fd, SHUT_WR);
    watch_for(&probe->watch, is_done ? EPOLLIN : EPOLLOUT);
}

static void on_probe(void *owner, struct watch *watch) {
    struct probe *probe = (struct probe *)watch;
    if (watch->events == EPOLLOUT) {
        send_answer(probe);
        return;
    }
    char bytes[4096];
    ssize_t size = recv(watch->fd, bytes, sizeof bytes, 0);
    if (size == 0 || (size < 0 && errno != EAGAIN)) {
        probe_close(probe);
    } else if (size > 0 && !probe->answer && take_bytes(probe, bytes, (size_t)size)) {
        probe->answer = make_answer(owner, probe->start);
        send_answer(probe);
    }
}

static void on_listener(void *owner, struct watch *listener) {
    struct http_server *server = owner;
    struct probe *oldest = server->probes;
    for (struct probe *probe = oldest; probe < server->probes + PROBES_MAX; probe++)
        if (probe->number < oldest->number)
            oldest = probe;
    probe_close(oldest);
    int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0)
        return;
    *oldest = (struct probe){{fd, 0, on_probe, server, NULL}, .number = ++server->probe_count};
    watch_for(&oldest->watch, EPOLLIN);
}

int http_server_open(struct http_server *server, const struct addresses *addresses) {
    server->listener = (struct watch){-1, 0, on_listener, server, NULL};
    TRY(addresses_listen(addresses, &server->listener.fd));
    for (size_t i = 0; i < PROBES_MAX; i++)
        server->probes[i].watch.fd = -1;
    watch_for(&server->listener, EPOLLIN);
    server->is_open = true;
    return 0;
}

void http_server_close(struct http_server *server) {
    if (!server->is_open)
        return;
    for (size_t i = 0; i < PROBES_MAX; i++)
        probe_close(&server->probes[i]);
    listener_close(&server->listener);
    server->is_open = false;
}
