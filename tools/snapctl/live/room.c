#include "tools/snapctl/live/room.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "tools/snapctl/fit/gpus.h"
#include "tools/snapctl/print/progress.h"

#define TURN_FILE "/run/gpusnap.turn" /* holds the time at which the turn was last taken */
#define POLL_MS 5

int room_take_turn(uint64_t timeout_ms, int *ret_turn) {
    *ret_turn = open(TURN_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    uint64_t seen = 0, stamp = 0, since_ns = monotonic_ns();
    while (flock(*ret_turn, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK) {
        if (pread(*ret_turn, &stamp, sizeof stamp, 0) > 0 && stamp != seen) {
            seen = stamp;
            since_ns = monotonic_ns();
        }
        if ((monotonic_ns() - since_ns) / NS_PER_MS > timeout_ms)
            return fail(OUTCOME_RETRY,
                        "timed out: another restore on this host is still under way");
        progress_show_wait("Waiting for other restores");
        sleep_ns(POLL_MS * NS_PER_MS);
    }
    progress_clear();
    stamp = realtime_ns();
    (void)pwrite_all(*ret_turn, &stamp, sizeof stamp, 0);
    return 0;
}

int ballast_add(struct ballast *ballast, CUdevice device, uint64_t bytes) {
    if (bytes < GRANULE)
        return 0;
    TRY(array_reserve(&ballast->handles, &ballast->capacity, ballast->count + 1,
                      sizeof *ballast->handles));
    TRY(driver_check(
        driver_create_memory(device, bytes - bytes % GRANULE, &ballast->handles[ballast->count]),
        "cuMemCreate"));
    ballast->count++;
    return 0;
}

void ballast_drop(struct ballast *ballast) {
    while (ballast->count)
        (void)driver.cuMemRelease(ballast->handles[--ballast->count]);
    free(ballast->handles);
    *ballast = (struct ballast){0};
}

static int add_room(struct ballast *ballast, const struct member *member, const struct room *room) {
    CUdevice device;
    if (gpus_find(room->gpu, &device) < 0)
        return fail(OUTCOME_REFUSED, "cannot make sure of GPU memory for process %d: %s",
                    member->process.pid, failure_text());
    int result = ballast_add(ballast, device, room->bytes);
    if (result == -OUTCOME_RETRY)
        return fail(OUTCOME_RETRY, "process %d needs %s of GPU memory, and less is free",
                    member->process.pid, size_text(member->reply.report.info.needed_bytes).text);
    return result;
}

int ballast_add_for(struct ballast *ballast, const struct job *job) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        for (size_t i = 0; member->fd >= 0 && i < member->reply.report.room_count; i++)
            if (member->reply.report.rooms[i].bytes)
                TRY(add_room(ballast, member, &member->reply.report.rooms[i]));
    return 0;
}

int room_check(const struct job *job) {
    gpus_prepare();
    AUTO_BALLAST struct ballast ballast = {0};
    return ballast_add_for(&ballast, job);
}
