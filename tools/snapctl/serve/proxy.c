#include "tools/snapctl/serve/proxy.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#include "tools/snapctl/base/output.h"

#define DIAL_PAUSE_MIN_NS NS_PER_MS
#define DIAL_PAUSE_MAX_NS (32 * NS_PER_MS)
#define ACCEPT_PAUSE_NS (20 * NS_PER_MS)
#define FIRST_WORD_NS (100 * NS_PER_MS) /* a client that is silent for longer awaits a greeting */
#define GREETING_NS (50 * NS_PER_MS)    /* which a program may take this long to send */
#define ALONE_NS NS_PER_S
#define CRIU_FDS 128 /* it inherits the limit, and needs this for a small program */

struct client {
    TAILQ_ENTRY(client) link;
    struct proxy *proxy;
    struct backend *backend; /* while it is passing */
    enum place place;
    bool is_load; /* it counts in that backend's */
    uint64_t accepted_ns;
    struct relay relay;
};

/* Of all proxies together. */
static struct clients parked = TAILQ_HEAD_INITIALIZER(parked);
static size_t client_total, kept_fds, fd_limit;

static struct clients *list_of(const struct client *client) {
    if (client->place == PLACE_PASSING)
        return &client->backend->clients;
    return client->place == PLACE_WAITING ? &client->proxy->waiting : &parked;
}

static void set_load(struct client *client, bool is_load) {
    struct backend *backend = client->backend;
    if (backend)
        backend->load += (size_t)is_load - client->is_load;
    client->is_load = is_load;
    if (backend && is_load && backend->is_untried) {
        backend->is_untried = false;
        backend->alone_until_ns = monotonic_ns() + ALONE_NS;
    }
}

static void enter(struct client *client, enum place place, struct backend *backend) {
    client->place = place;
    client->backend = backend;
    TAILQ_INSERT_TAIL(list_of(client), client, link);
    client->proxy->counts[place]++;
    client_total++;
}

static void leave(struct client *client) {
    set_load(client, false);
    TAILQ_REMOVE(list_of(client), client, link);
    client->proxy->counts[client->place]--;
    client_total--;
}

static void move(struct client *client, enum place place, struct backend *backend) {
    leave(client);
    enter(client, place, backend);
}

static void dismiss(struct client *client, bool cut) {
    leave(client);
    relay_close(&client->relay, cut);
    free(client);
}

static void drop(struct client *client) {
    client->proxy->dropped_count++;
    dismiss(client, true);
}

enum first_word {
    WORD_NOT_YET,
    WORD_SAID,
    WORD_NEVER,
};

static enum first_word peek(const struct client *client) {
    ssize_t size = recv(client->relay.client.watch.fd, &(char){0}, 1, MSG_PEEK);
    if (size > 0)
        return WORD_SAID;
    return size < 0 && errno == EAGAIN ? WORD_NOT_YET : WORD_NEVER;
}

/* It has no connection to a program by now. */
static void enqueue(struct client *client) {
    watch_for(&client->relay.client.watch, 0);
    move(client, PLACE_WAITING, NULL);
}

static void hear_parked(struct client *client) {
    enum first_word word = peek(client);
    if (word == WORD_SAID)
        enqueue(client);
    else if (word == WORD_NEVER)
        dismiss(client, false);
}

static bool takes_requests(const struct backend *backend) {
    return backend->is_open && !backend->alone_until_ns;
}

static size_t crowding(const struct backend *backend) {
    return backend->load < backend->proxy->concurrency ? 0 : backend->load;
}

/* Of those that can be dialled by then, the oldest with room, so that later ones fall idle when
 * the load drops. Failing that, the one with the least load. */
static struct backend *choose_backend(const struct proxy *proxy, uint64_t by_ns) {
    struct backend *best = NULL;
    for (struct backend *it = TAILQ_FIRST(&proxy->backends); it; it = TAILQ_NEXT(it, link))
        if (takes_requests(it) && it->redial_ns <= by_ns &&
            (!best || crowding(it) < crowding(best)))
            best = it;
    return best;
}

/* Whether a request has just come that another backend should have. */
static bool is_to_move(const struct client *client) {
    const struct backend *own = client->backend, *best = choose_backend(client->proxy, 0);
    bool is_well_placed = (own->is_open && client->is_load) ||
                          (takes_requests(own) &&
                           (!best || best == own || (crowding(best) && own->load <= best->load)));
    return !is_well_placed && relay_is_at_rest(&client->relay) && peek(client) == WORD_SAID;
}

/* Whether a request has come behind one that a closed backend has yet to answer. It is looked at
 * again with the next bytes of that reply. */
static bool is_to_wait(const struct client *client) {
    const struct relay *relay = &client->relay;
    return !client->backend->is_open && relay_is_owed(relay) && !relay->program.held &&
           http_framing_expects_request(&relay->http_framing) && peek(client) == WORD_SAID;
}

static void pass(struct client *client, const struct watch *ready) {
    struct backend *backend = client->backend;
    struct traffic *traffic = &client->proxy->traffic, before = *traffic;
    enum relay_course course = relay_move(&client->relay, ready, traffic);
    if (traffic->moved_ns != before.moved_ns)
        backend->moved_ns = traffic->moved_ns;
    backend->has_replied |= traffic->sent_bytes != before.sent_bytes;
    if (course == RELAY_GOES_ON)
        set_load(client, relay_is_owed(&client->relay));
    else
        dismiss(client, course == RELAY_BROKE);
}

static void on_client(void *owner, struct watch *watch) {
    struct client *client = owner;
    if (client->place == PLACE_PARKED) {
        hear_parked(client);
    } else if (watch == &client->relay.client.watch && is_to_move(client)) {
        watch_close(&client->relay.program.watch);
        enqueue(client);
    } else if (watch == &client->relay.client.watch && is_to_wait(client)) {
        watch_for(watch, 0);
    } else {
        pass(client, watch);
    }
}

static void turn_on(int fd, int level, int option) {
    (void)setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

static size_t client_count(const struct proxy *proxy) {
    return proxy->counts[PLACE_WAITING] + proxy->counts[PLACE_PASSING] +
           proxy->counts[PLACE_PARKED];
}

static bool has_room(void) {
    return kept_fds + 2 * (client_total + 1) <= fd_limit;
}

/* While descriptors are short, newcomers wait in the kernel's backlog. */
static void on_listener(void *owner, struct watch *listener) {
    struct proxy *proxy = owner;
    if (!has_room() && !TAILQ_EMPTY(&parked))
        dismiss(TAILQ_FIRST(&parked), false);
    int fd = has_room() ? accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK) : -1;
    if (fd < 0) {
        if (!has_room() || (errno != EAGAIN && errno != ECONNABORTED))
            proxy->deaf_until_ns = monotonic_ns() + ACCEPT_PAUSE_NS;
        return;
    }
    proxy->accepted_count++;
    if (proxy->counts[PLACE_WAITING] >= proxy->queue_max) {
        proxy->rejected_count++;
        watch_reset(&(struct watch){.fd = fd});
        return;
    }
    turn_on(fd, IPPROTO_TCP, TCP_NODELAY);
    turn_on(fd, SOL_SOCKET, SO_KEEPALIVE); /* nothing else would find a parked one gone */
    struct client *client = allocate(1, sizeof *client);
    client->proxy = proxy;
    client->accepted_ns = monotonic_ns();
    client->relay.client.watch = (struct watch){fd, 0, on_client, client, proxy->timer};
    client->relay.program.watch = (struct watch){-1, 0, on_client, client, proxy->timer};
    enter(client, PLACE_WAITING, NULL);
}

/* Returns 0 once it is connected, and otherwise an errno. */
static int connect_dial(const struct backend *backend) {
    const struct address *to = &backend->to.items[backend->dialled];
    int result = connect(backend->dial.fd, (const struct sockaddr *)&to->storage, to->size);
    return result == 0 || errno == EISCONN ? 0 : errno;
}

static void note_refusal(struct backend *backend, int error) {
    watch_close(&backend->dial);
    if (error == EAGAIN) /* a Unix socket's backlog is full */
        return;
    if (!backend->refused_since_ns || error == ECONNREFUSED)
        backend->refusal = error;
    if (!backend->refused_since_ns)
        backend->refused_since_ns = monotonic_ns();
    backend->dialled = (backend->dialled + 1) % backend->to.count;
}

static void stop_dialling(struct backend *backend) {
    watch_close(&backend->dial);
    backend->redial_ns = backend->dial_pause_ns = backend->refused_since_ns = 0;
}

static void join_first(struct backend *backend) {
    struct client *client = TAILQ_FIRST(&backend->proxy->waiting);
    if (client && takes_requests(backend)) {
        watch_for(&backend->dial, 0);
        move(client, PLACE_PASSING, backend);
        relay_start(&client->relay, backend->dial.fd);
        set_load(client, peek(client) == WORD_SAID);
        backend->dial.fd = -1;
        backend->proxy->joined_count++;
        backend->joined_ns = monotonic_ns();
    }
    stop_dialling(backend);
}

static void check_dial(void *owner, struct watch *dial) {
    struct backend *backend = owner;
    int error = connect_dial(backend);
    if (error == EALREADY) {
        backend->refused_since_ns = 0;
        watch_for(dial, EPOLLOUT);
    } else if (error) {
        note_refusal(backend, error);
    } else {
        join_first(backend);
    }
}

/* On one host a handshake ends at once, unless the program's backlog is full. TCP would then try
 * again only after seconds, and reset some of a crowd that did so together. So there is one dial at
 * a time, and one that hangs is soon replaced. */
static void start_dial(struct backend *backend) {
    watch_close(&backend->dial);
    backend->dial_pause_ns =
        MIN(MAX(backend->dial_pause_ns * 2, DIAL_PAUSE_MIN_NS), DIAL_PAUSE_MAX_NS);
    backend->redial_ns = monotonic_ns() + backend->dial_pause_ns;
    backend->dial.fd = socket(backend->to.items[backend->dialled].storage.ss_family,
                              SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int error = backend->dial.fd < 0 ? errno : connect_dial(backend);
    if (error && error != EINPROGRESS) {
        note_refusal(backend, error);
        return;
    }
    turn_on(backend->dial.fd, IPPROTO_TCP, TCP_NODELAY);
    if (error)
        check_dial(backend, &backend->dial);
    else
        join_first(backend);
}

void proxies_keep_descriptors(int count) {
    kept_fds += (size_t)count;
}

int proxies_check_descriptors(size_t more) {
    struct rlimit limit = {0};
    (void)getrlimit(RLIMIT_NOFILE, &limit);
    fd_limit = limit.rlim_cur;
    size_t least = MAX(kept_fds + more + 32, CRIU_FDS);
    if (fd_limit < least)
        return fail(OUTCOME_REFUSED, "serving takes at least %zu descriptors; raise `ulimit -n`",
                    least);
    return 0;
}

void proxy_open(struct proxy *proxy, struct timer *timer) {
    *proxy = (struct proxy){.timer = timer, .departed.proxy = proxy};
    TAILQ_INIT(&proxy->backends);
    TAILQ_INIT(&proxy->departed.clients);
    TAILQ_INIT(&proxy->waiting);
}

void proxy_listen(struct proxy *proxy, int fd) {
    proxy->listeners[proxy->listener_count++] =
        (struct watch){fd, 0, on_listener, proxy, proxy->timer};
    kept_fds++;
}

void proxy_stop_listening(struct proxy *proxy) {
    for (; proxy->listener_count; kept_fds--)
        listener_close(&proxy->listeners[--proxy->listener_count]);
}

uint64_t proxy_advance(struct proxy *proxy) {
    uint64_t now_ns = monotonic_ns();
    bool is_deaf = now_ns < proxy->deaf_until_ns;
    uint64_t next_ns = is_deaf ? proxy->deaf_until_ns : NEVER;
    for (size_t i = 0; i < proxy->listener_count; i++)
        watch_for(&proxy->listeners[i], is_deaf ? 0 : EPOLLIN);
    for (struct backend *it = TAILQ_FIRST(&proxy->backends); it; it = TAILQ_NEXT(it, link))
        if (it->has_replied || now_ns >= it->alone_until_ns)
            it->alone_until_ns = 0;
    for (struct backend *it;
         proxy->counts[PLACE_WAITING] && (it = choose_backend(proxy, now_ns));) {
        if (it->dial.fd >= 0)
            check_dial(it, &it->dial); /* its event may be behind others */
        if (proxy->counts[PLACE_WAITING] && takes_requests(it))
            start_dial(it);
    }
    for (struct backend *it = TAILQ_FIRST(&proxy->backends); it; it = TAILQ_NEXT(it, link)) {
        if (!takes_requests(it) || !proxy->counts[PLACE_WAITING])
            stop_dialling(it);
        next_ns = MIN(next_ns, it->redial_ns ?: it->alone_until_ns ?: NEVER);
    }
    return next_ns;
}

bool proxy_wants_program(struct proxy *proxy) {
    for (struct client *next, *client = TAILQ_FIRST(&proxy->waiting); client; client = next) {
        next = TAILQ_NEXT(client, link);
        enum first_word word = peek(client);
        if (word != WORD_NEVER)
            return word == WORD_SAID || monotonic_ns() > client->accepted_ns + FIRST_WORD_NS;
        dismiss(client, false);
    }
    return false;
}

static void each_client(const struct proxy *proxy, const struct clients *clients,
                        void (*visit)(struct client *)) {
    for (struct client *next, *client = TAILQ_FIRST(clients); client; client = next) {
        next = TAILQ_NEXT(client, link);
        if (client->proxy == proxy)
            visit(client);
    }
}

static void each_but_waiting(const struct proxy *proxy, void (*visit)(struct client *)) {
    for (struct backend *it = TAILQ_FIRST(&proxy->backends); it; it = TAILQ_NEXT(it, link))
        each_client(proxy, &it->clients, visit);
    each_client(proxy, &proxy->departed.clients, visit);
    if (proxy->counts[PLACE_PARKED])
        each_client(proxy, &parked, visit);
}

void proxy_drop_queue(struct proxy *proxy) {
    each_client(proxy, &proxy->waiting, drop);
    for (struct backend *it = TAILQ_FIRST(&proxy->backends); it; it = TAILQ_NEXT(it, link))
        stop_dialling(it);
}

static void dismiss_if_done(struct client *client) {
    const struct relay *relay = &client->relay;
    if (!relay_is_busy(relay) && (relay_is_at_rest(relay) || relay->program.has_ended))
        dismiss(client, false);
}

size_t proxy_drain(struct proxy *proxy) {
    proxy_stop_listening(proxy);
    each_but_waiting(proxy, dismiss_if_done);
    return client_count(proxy);
}

void proxy_close(struct proxy *proxy) {
    (void)proxy_drain(proxy);
    proxy_drop_queue(proxy);
    each_but_waiting(proxy, drop);
}

void backend_add(struct backend *backend, struct proxy *proxy) {
    *backend = (struct backend){.proxy = proxy, .dial = {-1, 0, check_dial, backend, proxy->timer}};
    TAILQ_INIT(&backend->clients);
    TAILQ_INSERT_TAIL(&proxy->backends, backend, link);
}

bool backend_is_busy(const struct backend *backend, uint64_t since_ns) {
    for (const struct client *client = TAILQ_FIRST(&backend->clients); client;
         client = TAILQ_NEXT(client, link))
        if (client->relay.moved_ns > since_ns && relay_is_busy(&client->relay))
            return true;
    return false;
}

/* Returns false if it cannot do without its program. */
static bool park(struct client *client) {
    struct relay *relay = &client->relay;
    if (!relay_is_at_rest(relay) || relay->http_framing.is_closing)
        return false;
    watch_close(&relay->program.watch);
    if (!relay->has_client_spoken && monotonic_ns() < relay->started_ns + GREETING_NS)
        enqueue(client);
    else
        move(client, PLACE_PARKED, NULL);
    return true;
}

/* Unless the program has said all, a proper end could pass for that of a whole reply. */
static void part_from_program(struct client *client) {
    if (park(client))
        return;
    if (relay_is_busy(&client->relay))
        drop(client);
    else
        dismiss(client, false);
}

void backend_park(struct backend *backend) {
    backend->is_open = false;
    each_client(backend->proxy, &backend->clients, part_from_program);
}

static void outlive_program(struct client *client) {
    if (!park(client))
        move(client, PLACE_PASSING, &client->proxy->departed);
}

void backend_remove(struct backend *backend) {
    stop_dialling(backend);
    each_client(backend->proxy, &backend->clients, outlive_program);
    TAILQ_REMOVE(&backend->proxy->backends, backend, link);
}
