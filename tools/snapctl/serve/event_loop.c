#include "tools/snapctl/serve/event_loop.h"

#include <errno.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"

static int epoll = -1;
static LIST_HEAD(, timer) timers;
static uint64_t earliest_ns = NEVER; /* none is due sooner */

int loop_open(struct watch *signals, bool takes_hangup) {
    sigset_t taken;
    sigemptyset(&taken);
    sigaddset(&taken, SIGTERM);
    sigaddset(&taken, SIGINT);
    sigaddset(&taken, SIGCHLD);
    if (takes_hangup)
        sigaddset(&taken, SIGHUP);
    sigset_t blocked = taken;
    sigaddset(&blocked, SIGPIPE);
    (void)signal(SIGCHLD, SIG_DFL); /* if it were ignored, no child could be waited for */
    (void)sigprocmask(SIG_BLOCK, &blocked, NULL);
    epoll = epoll_create1(EPOLL_CLOEXEC);
    signals->fd = signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK);
    if (epoll < 0 || signals->fd < 0)
        return fail_errno(errno, "cannot wait for events");
    watch_for(signals, EPOLLIN);
    return 0;
}

int loop_take_signal(const struct watch *signals) {
    struct signalfd_siginfo info;
    return read(signals->fd, &info, sizeof info) == sizeof info ? (int)info.ssi_signo : 0;
}

void timer_set(struct timer *timer, uint64_t due_ns) {
    if (!timer->is_set)
        LIST_INSERT_HEAD(&timers, timer, link);
    timer->is_set = true;
    timer->due_ns = due_ns;
    earliest_ns = MIN(earliest_ns, due_ns);
}

void timer_stop(struct timer *timer) {
    if (timer->is_set)
        LIST_REMOVE(timer, link);
    timer->is_set = false;
}

void timers_hasten(void) {
    for (struct timer *timer = LIST_FIRST(&timers); timer; timer = LIST_NEXT(timer, link))
        timer_set(timer, 0);
}

static void ring(struct timer *timer) {
    timer->due_ns = NEVER;
    timer->ring(timer->owner);
}

static void ring_timers(void) {
    uint64_t now_ns = monotonic_ns();
    if (now_ns < earliest_ns)
        return;
    earliest_ns = NEVER;
    for (struct timer *next, *timer = LIST_FIRST(&timers); timer; timer = next) {
        next = LIST_NEXT(timer, link);
        if (timer->due_ns <= now_ns)
            ring(timer);
        else
            earliest_ns = MIN(earliest_ns, timer->due_ns);
    }
}

static void handle_event(uint64_t deadline_ns) {
    uint64_t now_ns = monotonic_ns();
    uint64_t wait_ms = deadline_ns > now_ns ? (deadline_ns - now_ns - 1) / NS_PER_MS + 1 : 0;
    struct epoll_event event;
    if (epoll_wait(epoll, &event, 1, deadline_ns == NEVER ? -1 : (int)MIN(wait_ms, INT_MAX)) != 1)
        return;
    struct watch *watch = event.data.ptr;
    struct timer *timer = watch->timer;
    watch->ready(watch->owner, watch);
    if (timer)
        ring(timer);
}

void loop_turn(uint64_t deadline_ns) {
    handle_event(MIN(deadline_ns, earliest_ns));
    ring_timers();
}

void watch_for(struct watch *watch, uint32_t events) {
    if (watch->fd < 0 || events == watch->events)
        return;
    int change = events ? EPOLL_CTL_MOD : EPOLL_CTL_DEL;
    struct epoll_event event = {events, {.ptr = watch}};
    if (epoll_ctl(epoll, watch->events ? change : EPOLL_CTL_ADD, watch->fd, &event) < 0)
        (void)must(NULL); /* only the kernel's memory can be the cause */
    watch->events = events;
}

/* Closing alone would leave it watched while a forked child has the descriptor. */
void watch_close(struct watch *watch) {
    watch_for(watch, 0);
    close_pointed(&watch->fd);
}

void watch_reset(struct watch *watch) {
    struct linger none = {.l_onoff = 1};
    if (watch->fd >= 0)
        (void)setsockopt(watch->fd, SOL_SOCKET, SO_LINGER, &none, sizeof none);
    watch_close(watch);
}
