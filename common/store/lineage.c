#include "common/store/lineage.h"

#include <fcntl.h>
#include <sys/random.h>

#include "common/store/open.h"

void lineage_extend(struct lineage *lineage) {
    uint64_t number;
    if (getrandom(&number, sizeof number, 0) < 0)
        number = hash_of((uint64_t[]){realtime_ns(), monotonic_ns()}, 2 * sizeof number).low;
    struct generation *generations = lineage->generations;
    memmove(generations + 1, generations, (LINEAGE_DEPTH - 1) * sizeof *generations);
    *generations = (struct generation){.process = number >> 2 | 1};
    if (!lineage_is_known(lineage))
        lineage->first_process = generations->process;
}

static struct flock range_of(const struct lineage *lineage, bool for_dump, short type) {
    const struct generation *own = lineage->generations;
    uint64_t offset = own->process + (for_dump ? own->dumps : 0);
    return (struct flock){.l_type = type, .l_start = (off_t)offset, .l_len = 1};
}

bool lineage_lock(const struct lineage *lineage, int folder, bool for_dump) {
    struct flock process = range_of(lineage, false, F_RDLCK);
    struct flock dump = range_of(lineage, for_dump, F_RDLCK);
    return fcntl(folder, F_OFD_SETLK, &process) == 0 && fcntl(folder, F_OFD_SETLK, &dump) == 0;
}

/* In doubt, it is. */
bool lineage_is_locked(const struct lineage *lineage, const struct store *store, bool for_dump) {
    struct flock range = range_of(lineage, for_dump, F_WRLCK);
    return fcntl(store->root, F_OFD_GETLK, &range) < 0 || range.l_type != F_UNLCK;
}
