/* The proxy between Unix sockets, on which what is sent has arrived when the call returns. */
#include <criterion/criterion.h>
#include <unistd.h>

#include "tools/snapctl/serve/proxy.h"

#define FIRST "GET /1 HTTP/1.1\r\n\r\n"
#define SECOND "GET /2 HTTP/1.1\r\n\r\n"
#define REPLY_WITH(header) "HTTP/1.1 204 No Content\r\n" header "\r\n"
#define REPLY REPLY_WITH("")

static struct proxy proxy;
static struct address front;
static struct backend backends[2];
static int programs[2];

static void advance(void *unused) {
    (void)unused;
    timer_set(proxy.timer, proxy_advance(&proxy));
}

static void settle(void) {
    advance(NULL);
    for (int i = 0; i < 10; i++)
        loop_turn(0);
}

/* Its backlog holds one connection. */
static int listen_anywhere(struct address *ret_address) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    *ret_address = (struct address){{.ss_family = AF_UNIX}, sizeof ret_address->storage};
    struct sockaddr *name = (struct sockaddr *)&ret_address->storage;
    cr_assert(bind(fd, name, sizeof(sa_family_t)) == 0 && listen(fd, 0) == 0 &&
              getsockname(fd, name, &ret_address->size) == 0);
    return fd;
}

static void set_up(void) {
    static struct timer timer = {.ring = advance};
    static struct watch signals;
    cr_assert(loop_open(&signals, false) == 0 && proxies_check_descriptors(0) == 0);
    watch_close(&signals);
    proxy_open(&proxy, &timer);
    proxy.queue_max = proxy.concurrency = 8;
    proxy_listen(&proxy, listen_anywhere(&front));
    for (size_t i = 0; i < COUNT_OF(backends); i++) {
        backend_add(&backends[i], &proxy);
        programs[i] = listen_anywhere(backends[i].to.items);
        backends[i].to.count = 1;
    }
    backends[0].is_open = true;
}

TestSuite(proxy, .init = set_up);

static void say(int fd, const char *text) {
    cr_assert_eq(write(fd, text, strlen(text)), (ssize_t)strlen(text));
    settle();
}

static bool hears(int fd, const char *text) {
    char heard[256] = "";
    return recv(fd, heard, sizeof heard - 1, MSG_DONTWAIT) >= 0 && strcmp(heard, text) == 0;
}

static int ask(void) {
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    cr_assert_eq(connect(fd, (struct sockaddr *)&front.storage, front.size), 0);
    say(fd, FIRST);
    return fd;
}

Test(proxy, a_pipelined_request_does_not_go_to_a_backend_that_has_closed) {
    int client = ask(), old = accept(programs[0], NULL, NULL);
    say(old, REPLY);
    say(client, FIRST);
    backends[0].is_open = false;
    backends[1].is_open = true;
    say(client, SECOND);
    cr_assert(hears(old, FIRST FIRST));
    say(old, REPLY);
    int new = accept(programs[1], NULL, NULL);
    cr_assert(hears(new, SECOND));
    say(new, REPLY);
    cr_assert(hears(client, REPLY REPLY REPLY));
}

Test(proxy, a_client_that_awaits_the_end_of_its_connection_is_not_parked) {
    const char *replies[] = {REPLY_WITH("connection: Close\r\n"), "HTTP/1.0 204 -\r\n\r\n", REPLY};
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        backends[0].is_open = true;
        int client = ask();
        say(accept(programs[0], NULL, NULL), replies[i]);
        backend_park(&backends[0]);
        cr_expect(hears(client, replies[i]));
        cr_expect_eq(hears(client, ""), i < 2, "reply %zu", i);
    }
}

Test(proxy, a_full_backlog_is_no_refusal) {
    (void)ask();
    (void)ask();
    cr_assert_eq(proxy.counts[PLACE_WAITING], 1);
    cr_assert_not(backends[0].refused_since_ns);
}

Test(proxy, an_untried_backend_gets_one_request_until_it_replies) {
    backends[0].is_untried = true;
    (void)ask();
    int program = accept(programs[0], NULL, NULL);
    cr_assert(backends[0].alone_until_ns);
    backends[0].alone_until_ns = NEVER; /* however slow this test is */
    (void)ask();
    cr_assert_lt(accept(programs[0], NULL, NULL), 0);
    say(program, REPLY);
    cr_assert(hears(accept(programs[0], NULL, NULL), FIRST));
}
