#include "tools/snapctl/client/gpu_reservation.h"

#include "tools/snapctl/gpu/devices.h"

int reservation_add(struct reservation *reservation, CUdevice device, uint64_t bytes) {
    if (bytes < GRANULE)
        return 0;
    TRY(array_reserve(&reservation->handles, &reservation->capacity, reservation->count + 1,
                      sizeof *reservation->handles));
    TRY(driver_check(driver_create_memory(device, bytes - bytes % GRANULE,
                                          &reservation->handles[reservation->count]),
                     "cuMemCreate"));
    reservation->count++;
    return 0;
}

void reservation_drop(struct reservation *reservation) {
    while (reservation->count)
        (void)driver.cuMemRelease(reservation->handles[--reservation->count]);
    free(reservation->handles);
    *reservation = (struct reservation){0};
}

static int add_room(struct reservation *reservation, const struct member *member,
                    const struct gpu_need *gpu_need) {
    CUdevice device;
    if (gpus_find(gpu_need->gpu, &device) < 0)
        return fail(OUTCOME_REFUSED, "cannot make sure of GPU memory for process %d: %s",
                    member->process.pid, failure_text());
    TRY(gpus_check_allowed(device));
    int result = reservation_add(reservation, device, gpu_need->bytes);
    if (result == -OUTCOME_RETRY)
        return fail(OUTCOME_RETRY,
                    "process %d needs %s of GPU memory, and less is free; suspend or end another "
                    "program on that GPU",
                    member->process.pid, size_text(member->reply.report.info.needed_bytes).text);
    return result;
}

int reservation_add_for(struct reservation *reservation, const struct job *job) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        for (size_t i = 0; member->fd >= 0 && i < member->reply.report.gpu_need_count; i++)
            if (member->reply.report.gpu_needs[i].bytes)
                TRY(add_room(reservation, member, &member->reply.report.gpu_needs[i]));
    return 0;
}

int reservation_check(const struct job *job) {
    gpus_prepare();
    AUTO_RESERVATION struct reservation reservation = {0};
    return reservation_add_for(&reservation, job);
}
