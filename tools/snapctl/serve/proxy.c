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

struct client {
    TAILQ_ENTRY(client) link;
    struct proxy *proxy;
    enum place place;
    uint64_t accepted_ns;
    struct relay relay;
};

static void enter(struct client *client, enum place place) {
    client->place = place;
    TAILQ_INSERT_TAIL(&client->proxy->clients[place], client, link);
    client->proxy->counts[place]++;
}

static void leave(struct client *client) {
    TAILQ_REMOVE(&client->proxy->clients[client->place], client, link);
    client->proxy->counts[client->place]--;
}

static void move(struct client *client, enum place place) {
    leave(client);
    enter(client, place);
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

static void hear_parked(struct client *client, struct watch *watch) {
    enum first_word word = peek(client);
    if (word == WORD_SAID) {
        watch_for(watch, 0);
        move(client, PLACE_WAITING);
    } else if (word == WORD_NEVER) {
        dismiss(client, false);
    }
}

static void on_client(void *owner, struct watch *watch) {
    struct client *client = owner;
    if (client->place == PLACE_PARKED) {
        hear_parked(client, watch);
        return;
    }
    enum relay_course course = relay_move(&client->relay, watch, &client->proxy->traffic);
    if (course != RELAY_GOES_ON)
        dismiss(client, course == RELAY_BROKE);
}

static void turn_on(int fd, int level, int option) {
    (void)setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

static size_t client_count(const struct proxy *proxy) {
    return proxy->counts[PLACE_WAITING] + proxy->counts[PLACE_PASSING] +
           proxy->counts[PLACE_PARKED];
}

/* While descriptors are short, newcomers wait in the kernel's backlog. */
static void on_listener(void *owner, struct watch *listener) {
    struct proxy *proxy = owner;
    if (client_count(proxy) == proxy->client_max && proxy->counts[PLACE_PARKED])
        dismiss(TAILQ_FIRST(&proxy->clients[PLACE_PARKED]), false);
    bool has_room = client_count(proxy) < proxy->client_max;
    int fd = has_room ? accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK) : -1;
    if (fd < 0) {
        if (!has_room || (errno != EAGAIN && errno != ECONNABORTED))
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
    client->relay.client.watch = (struct watch){fd, 0, on_client, client};
    client->relay.program.watch = (struct watch){-1, 0, on_client, client};
    enter(client, PLACE_WAITING);
}

/* Returns 0 once it is connected, and otherwise an errno. */
static int connect_dial(const struct proxy *proxy) {
    const struct address *to = &proxy->to.items[proxy->dialled];
    int result = connect(proxy->dial.fd, (const struct sockaddr *)&to->storage, to->size);
    return result == 0 || errno == EISCONN ? 0 : errno;
}

static void note_refusal(struct proxy *proxy, int error) {
    watch_close(&proxy->dial);
    if (!proxy->refused_since_ns || error == ECONNREFUSED)
        proxy->refusal = error;
    if (!proxy->refused_since_ns)
        proxy->refused_since_ns = monotonic_ns();
    proxy->dialled = (proxy->dialled + 1) % proxy->to.count;
}

static void check_dial(void *owner, struct watch *dial) {
    struct proxy *proxy = owner;
    int error = connect_dial(proxy);
    if (error == EALREADY) {
        proxy->refused_since_ns = 0;
        watch_for(dial, EPOLLOUT);
    } else if (error) {
        note_refusal(proxy, error);
    } else {
        struct client *client = TAILQ_FIRST(&proxy->clients[PLACE_WAITING]);
        watch_for(dial, 0);
        move(client, PLACE_PASSING);
        relay_start(&client->relay, dial->fd);
        dial->fd = -1;
        proxy->joined_count++;
        proxy->joined_ns = monotonic_ns();
        proxy->redial_ns = proxy->dial_pause_ns = proxy->refused_since_ns = 0;
    }
}

/* On one host a handshake ends at once, unless the program's backlog is full. TCP would then try
 * again only after seconds, and reset some of a crowd that did so together. So there is one dial at
 * a time, and one that hangs is soon replaced. */
static void start_dial(struct proxy *proxy) {
    watch_close(&proxy->dial);
    proxy->dial_pause_ns = MIN(MAX(proxy->dial_pause_ns * 2, DIAL_PAUSE_MIN_NS), DIAL_PAUSE_MAX_NS);
    proxy->redial_ns = monotonic_ns() + proxy->dial_pause_ns;
    proxy->dial.fd = socket(proxy->to.items[proxy->dialled].storage.ss_family,
                            SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int error = proxy->dial.fd < 0 ? errno : connect_dial(proxy);
    if (error && error != EINPROGRESS) {
        note_refusal(proxy, error);
        return;
    }
    turn_on(proxy->dial.fd, IPPROTO_TCP, TCP_NODELAY);
    check_dial(proxy, &proxy->dial);
}

static void stop_dialling(struct proxy *proxy) {
    watch_close(&proxy->dial);
    proxy->redial_ns = proxy->dial_pause_ns = proxy->refused_since_ns = 0;
}

int proxy_open(struct proxy *proxy, const struct addresses *to, size_t queue_max,
               size_t spare_fds) {
    *proxy = (struct proxy){.to = *to, .queue_max = queue_max, .dial = {-1, 0, check_dial, proxy}};
    for (enum place place = 0; place < PLACE_COUNT; place++)
        TAILQ_INIT(&proxy->clients[place]);
    struct rlimit limit = {0};
    (void)getrlimit(RLIMIT_NOFILE, &limit);
    const size_t for_criu = 128; /* it inherits the limit, and needs this for a small program */
    size_t least = MAX(spare_fds + 2, for_criu);
    if (limit.rlim_cur < least)
        return fail(OUTCOME_REFUSED, "serving takes at least %zu descriptors; raise `ulimit -n`",
                    least);
    proxy->client_max = (limit.rlim_cur - spare_fds) / 2;
    return 0;
}

void proxy_listen(struct proxy *proxy, int fd) {
    proxy->listeners[proxy->listener_count++] = (struct watch){fd, 0, on_listener, proxy};
}

uint64_t proxy_advance(struct proxy *proxy, bool program_runs) {
    uint64_t now_ns = monotonic_ns();
    bool is_deaf = now_ns < proxy->deaf_until_ns;
    for (size_t i = 0; i < proxy->listener_count; i++)
        watch_for(&proxy->listeners[i], is_deaf ? 0 : EPOLLIN);
    if (!program_runs)
        stop_dialling(proxy);
    if (proxy->dial.fd >= 0 && now_ns >= proxy->redial_ns)
        check_dial(proxy, &proxy->dial); /* its event may be behind others */
    while (program_runs && proxy->counts[PLACE_WAITING] && now_ns >= proxy->redial_ns)
        start_dial(proxy);
    return MIN(is_deaf ? proxy->deaf_until_ns : NEVER, proxy->redial_ns ? proxy->redial_ns : NEVER);
}

bool proxy_wants_program(struct proxy *proxy) {
    for (struct client *next, *client = TAILQ_FIRST(&proxy->clients[PLACE_WAITING]); client;
         client = next) {
        next = TAILQ_NEXT(client, link);
        enum first_word word = peek(client);
        if (word != WORD_NEVER)
            return word == WORD_SAID || monotonic_ns() > client->accepted_ns + FIRST_WORD_NS;
        dismiss(client, false);
    }
    return false;
}

bool proxy_is_busy(const struct proxy *proxy, uint64_t since_ns) {
    for (const struct client *client = TAILQ_FIRST(&proxy->clients[PLACE_PASSING]); client;
         client = TAILQ_NEXT(client, link))
        if (client->relay.moved_ns > since_ns && relay_is_busy(&client->relay))
            return true;
    return false;
}

static void each_client(struct proxy *proxy, enum place place, void (*visit)(struct client *)) {
    for (struct client *next, *client = TAILQ_FIRST(&proxy->clients[place]); client;
         client = next) {
        next = TAILQ_NEXT(client, link);
        visit(client);
    }
}

/* Unless the program has said all, a proper end could pass for that of a whole reply. */
static void part_from_program(struct client *client) {
    struct relay *relay = &client->relay;
    if (relay_is_at_rest(relay)) {
        watch_reset(&relay->program.watch); /* so that no TIME_WAIT holds the program's port */
        move(client, PLACE_PARKED);
    } else if (relay_is_busy(relay)) {
        drop(client);
    } else {
        dismiss(client, false);
    }
}

void proxy_park(struct proxy *proxy) {
    each_client(proxy, PLACE_PASSING, part_from_program);
}

void proxy_drop_queue(struct proxy *proxy) {
    stop_dialling(proxy);
    each_client(proxy, PLACE_WAITING, drop);
}

static void dismiss_if_done(struct client *client) {
    const struct relay *relay = &client->relay;
    if (!relay_is_busy(relay) && (relay_is_at_rest(relay) || relay->program.has_ended))
        dismiss(client, false);
}

size_t proxy_drain(struct proxy *proxy) {
    while (proxy->listener_count)
        watch_close(&proxy->listeners[--proxy->listener_count]);
    each_client(proxy, PLACE_PASSING, dismiss_if_done);
    each_client(proxy, PLACE_PARKED, dismiss_if_done);
    return client_count(proxy);
}

void proxy_close(struct proxy *proxy) {
    (void)proxy_drain(proxy);
    proxy_drop_queue(proxy);
    each_client(proxy, PLACE_PASSING, drop);
    each_client(proxy, PLACE_PARKED, drop);
}
