#include "tools/snapctl/client/reservation.h"

#include "tools/snapctl/gpu/devices.h"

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
