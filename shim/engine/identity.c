#include "shim/engine/identity.h"

#include <fcntl.h>

#include "common/store/open.h"

/* They belong to the task that has the turn. */
static struct lineage lineage;
static int locked_folder = -1;

static void start_anew(void) {
    lineage = (struct lineage){.started_ns = realtime_ns()};
    locked_folder = -1; /* a child closes it with the rest of the store */
}

__attribute__((constructor)) static void note_start(void) {
    start_anew();
    (void)pthread_atfork(NULL, NULL, start_anew);
}

void identity_unlock(void) {
    (void)file_close(&locked_folder);
}

bool identity_lock(const struct store *store) {
    int folder = file_open(store->root, ".", O_RDONLY | O_DIRECTORY);
    bool is_locked = lineage_lock(&lineage, folder, false);
    identity_unlock();
    locked_folder = folder;
    return is_locked;
}

struct lineage identity_for(const struct task *task) {
    if (!lineage_is_known(&lineage))
        lineage_extend(&lineage);
    lineage.generations->dumps += task_is_dump(task);
    bool is_locked = task_is_dump(task) ? lineage_lock(&lineage, task->folder, true)
                                        : identity_lock(task->store);
    return is_locked ? lineage : (struct lineage){0};
}

void identity_become_copy(void) {
    lineage_extend(&lineage);
}
