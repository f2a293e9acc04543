#include "shim/engine/staging_copy.h"

#include "common/base/util.h"
#include "shim/core/settings.h"
#include "shim/objects/memory/lease.h"

bool stash_is_allowed(const struct task *task) {
    return options()->spare_bytes >= GRANULE && !task->request.saving.shares_gpu;
}

int stash_fill(struct stash *stash, struct workspace *workspace, const struct chunk_list *chunks) {
    uint64_t address = 0, wanted = round_up(chunks->count * CHUNK_SIZE, GRANULE);
    uint64_t room = lease_take(workspace->device, MIN(wanted, options()->spare_bytes), &address);
    size_t count = MIN(chunks->count, room / CHUNK_SIZE);
    struct chunk_list *part = &stash->parts[workspace->device];
    AUTO_FREE struct copy_job *jobs = calloc(count + 1, sizeof *jobs);
    TRY(jobs ? chunk_list_reserve(part, count) : fail_memory());
    for (; part->count < count; part->count++, address += CHUNK_SIZE) {
        jobs[part->count] = (struct copy_job){address, chunks->addresses[part->count], CHUNK_SIZE};
        part->addresses[part->count] = address;
    }
    TRY(workspace_copy(workspace, jobs, count));
    return workspace_hash(workspace, part->addresses, count, NULL, part->hashes);
}

struct writing {
    struct stash *stash;
    struct task *task;
};

static int write_part(void *context, unsigned index) {
    const struct writing *writing = context;
    CUdevice device = gpus.devices[index];
    return pipeline_save(&gpus.on[device], &writing->stash->parts[device], writing->task->writer,
                         &writing->task->progress);
}

int stash_write(struct stash *stash, struct task *task) {
    int result = run_parallel((unsigned)gpus.count, write_part, &(struct writing){stash, task});
    KEEPING_FAILURE(stash_free(stash));
    return result;
}

void stash_free(struct stash *stash) {
    lease_end();
    for (size_t device = 0; device < DEVICES_MAX; device++)
        chunk_list_free(&stash->parts[device]);
}
