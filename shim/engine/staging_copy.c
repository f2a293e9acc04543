#include "shim/engine/staging_copy.h"

#include "common/base/util.h"
#include "shim/core/settings.h"
#include "shim/objects/memory/lease.h"

struct chunk_list staging_copy[DEVICES_MAX];
static atomic_bool has_lease; /* or else any that there is keeps the deferred graphs' memory */

bool staging_copy_is_allowed(const struct task *task) {
    return settings()->spare_bytes >= GRANULE && !task->request.saving.shares_gpu;
}

int staging_copy_fill(struct workspace *workspace, struct chunk_list *chunks, void *context) {
    (void)context;
    uint64_t address = 0, wanted = round_up(chunks->count * CHUNK_SIZE, GRANULE);
    has_lease = true;
    uint64_t room = lease_take(workspace->device, MIN(wanted, settings()->spare_bytes), &address);
    size_t count = MIN(chunks->count, room / CHUNK_SIZE);
    struct chunk_list *part = &staging_copy[workspace->device];
    AUTO_FREE struct copy_job *jobs = calloc(count + 1, sizeof *jobs);
    TRY(jobs ? chunk_list_reserve(part, count) : fail_memory());
    for (; part->count < count; part->count++, address += CHUNK_SIZE) {
        jobs[part->count] = (struct copy_job){address, chunks->addresses[part->count], CHUNK_SIZE};
        part->addresses[part->count] = address;
    }
    TRY(workspace_copy(workspace, jobs, count));
    return workspace_hash(workspace, part->addresses, count, NULL, part->hashes);
}

static int write_part(void *context, unsigned index) {
    struct task *task = context;
    CUdevice device = workspaces.devices[index];
    return pipeline_save(&workspaces.on[device], &staging_copy[device], task->writer,
                         &task->progress);
}

int staging_copy_write(struct task *task) {
    int result = run_parallel((unsigned)workspaces.count, write_part, task);
    KEEPING_FAILURE(staging_copy_free());
    return result;
}

void staging_copy_free(void) {
    if (atomic_exchange(&has_lease, false))
        lease_end();
    for (size_t device = 0; device < DEVICES_MAX; device++)
        chunk_list_free(&staging_copy[device]);
}
