#include "shim/objects/memory/released.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/gate.h"
#include "shim/objects/ipc/descriptor.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct object **physicals;
static size_t count, capacity;
static uint64_t pause_ns; /* of the thread; 0 if there is none */

/* Looks at those below *place, from the top. */
static bool find_unheld(size_t *place) {
    for (*place = MIN(*place, count); *place > 0;)
        if (!descriptor_is_held(physicals[--*place]->serial))
            return true;
    return false;
}

static const struct object *take_unheld(size_t *place) {
    LOCK_SCOPE(&lock);
    if (!find_unheld(place))
        return NULL;
    const struct object *physical = physicals[*place];
    physicals[*place] = physicals[--count];
    return physical;
}

void released_sweep(void) {
    size_t place = SIZE_MAX;
    for (const struct object *physical; (physical = take_unheld(&place));)
        (void)hook_cuMemRelease(physical->record.handle);
}

/* Ranks let go within moments of each other, so it looks often at first. */
static uint64_t next_pause(bool *ret_any_unheld) {
    LOCK_SCOPE(&lock);
    *ret_any_unheld = find_unheld(&(size_t){SIZE_MAX});
    return pause_ns = count ? MIN(2 * pause_ns, NS_PER_S) : 0;
}

static void *watch(void *unused) {
    thread_is_ours = false; /* so that the gate holds it */
    bool any_unheld;
    for (uint64_t sleep_for_ns; (sleep_for_ns = next_pause(&any_unheld)); sleep_ns(sleep_for_ns)) {
        if (any_unheld && gate_enter("freeing what was shared") == CUDA_SUCCESS) {
            RELAXED_SCOPE(); /* the program may be capturing */
            released_sweep();
            gate_leave();
        }
    }
    return unused;
}

bool released_keep(struct object *physical) {
    if (!physical->source || !physical->extra || !descriptor_is_held(physical->serial))
        return false;
    LOCK_SCOPE(&lock);
    if (array_reserve(&physicals, &capacity, count + 1, sizeof *physicals) < 0)
        return false;
    physicals[count++] = physical;
    if (pause_ns || thread_start_detached("gpusnap-release", watch, NULL) == 0)
        pause_ns = NS_PER_MS;
    return true;
}
