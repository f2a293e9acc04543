#include <criterion/criterion.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "tools/snapctl/gpu/restore_queue.h"

#define WAITERS 8
#define PATIENCE_MS 30000

static int file;
static char path[32];
static uintptr_t served[WAITERS];
static atomic_uint served_count;

static void make_file(void) {
    file = memfd_create("turn", MFD_CLOEXEC);
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", file);
}

TestSuite(turn, .init = make_file);

static void *wait_and_note(void *number) {
    AUTO_CLOSE int turn = -1;
    if (restore_queue_wait(path, PATIENCE_MS, &turn) == 0)
        served[served_count++] = (uintptr_t)number;
    return NULL;
}

static void await_ticket_after(uint64_t time_ns) {
    for (struct flock later = {.l_type = F_UNLCK}; later.l_type == F_UNLCK; sleep_ns(NS_PER_MS)) {
        cr_assert_lt(realtime_ns() - time_ns, PATIENCE_MS * NS_PER_MS);
        later = (struct flock){.l_type = F_WRLCK, .l_start = (off_t)time_ns};
        cr_assert_eq(fcntl(file, F_OFD_GETLK, &later), 0);
    }
}

static void assert_served_in_order(int first, size_t count) {
    pthread_t waiters[WAITERS];
    for (uintptr_t i = 0; i < count; i++) {
        uint64_t before_ns = realtime_ns(); /* which a waiter in another time namespace shares */
        cr_assert_eq(thread_start(&waiters[i], wait_and_note, (void *)i), 0);
        await_ticket_after(before_ns);
    }
    cr_assert_eq(served_count, 0);
    close(first);
    for (size_t i = 0; i < count; i++)
        pthread_join(waiters[i], NULL);
    cr_assert_eq(served_count, count);
    for (size_t i = 0; i < count; i++)
        cr_assert_eq(served[i], i);
}

static void add_stopped_waiter(void) {
    struct flock ticket = {.l_type = F_RDLCK, .l_start = 1, .l_len = 1};
    cr_assert_eq(fcntl(file, F_OFD_SETLK, &ticket), 0);
}

Test(turn, waiters_are_served_in_the_order_in_which_they_came) {
    int first = -1;
    cr_assert_eq(restore_queue_wait(path, 0, &first), 0);
    assert_served_in_order(first, WAITERS);
}

Test(turn, those_behind_a_stopped_waiter_keep_their_order) {
    int first = -1;
    cr_assert_eq(restore_queue_wait(path, 0, &first), 0);
    add_stopped_waiter();
    assert_served_in_order(first, 5);
}

Test(turn, a_stopped_waiter_uses_up_no_timeout) {
    AUTO_CLOSE int turn = -1;
    add_stopped_waiter();
    cr_assert_eq(restore_queue_wait(path, 0, &turn), 0);
}

Test(turn, one_that_never_ends_is_given_up_on) {
    AUTO_CLOSE int first = -1, second = -1;
    cr_assert_eq(restore_queue_wait(path, 0, &first), 0);
    cr_assert_eq(restore_queue_wait(path, 20, &second), -OUTCOME_RETRY);
}

Test(turn, a_user_who_cannot_reach_the_file_goes_ahead) {
    int turn = 0;
    cr_assert_eq(restore_queue_wait("/dev/null/turn", 0, &turn), 0);
    cr_assert_eq(turn, -1);
}
