#include "common/store/retention.h"

#include <errno.h>
#include <signal.h>

#include "common/base/failure.h"
#include "common/base/util.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

typedef const struct snapshot_info *info_pointer;

static int compare_processes(info_pointer a, info_pointer b) {
    return a->pid != b->pid ? ORDER(a->pid, b->pid) : strcmp(a->command, b->command);
}

static int compare_series(info_pointer a, info_pointer b) {
    return a->tag[0] || b->tag[0] ? strcmp(a->tag, b->tag) : compare_processes(a, b);
}

/* A suspend's snapshot may not be on disk, so it must not displace one that is. */
static int compare_queues(info_pointer a, info_pointer b) {
    int order = compare_series(a, b);
    return order ? order : ORDER(a->for_suspend, b->for_suspend);
}

static int compare_owners(info_pointer a, info_pointer b) {
    int order = compare_queues(a, b);
    return order ? order : compare_processes(a, b);
}

struct grouping {
    int (*compare)(info_pointer a, info_pointer b);
};

static int newest_first_in_groups(const void *left, const void *right, void *grouping) {
    info_pointer a = *(const info_pointer *)left, b = *(const info_pointer *)right;
    int order = ((struct grouping *)grouping)->compare(a, b);
    if (!order)
        order = ORDER(b->created_ns, a->created_ns);
    return order ? order : strcmp(b->id, a->id);
}

/* A pid that is another process's by now only makes us keep more. */
static bool is_running(uint32_t pid) {
    return (pid_t)pid > 0 && (kill((pid_t)pid, 0) == 0 || errno == EPERM);
}

int retention_judge(struct retention retention, const struct snapshot_info *infos,
                    const bool *are_broken, size_t count, enum retention_verdict *ret_standings) {
    AUTO_FREE info_pointer *sorted = calloc(count + 1, sizeof(info_pointer));
    AUTO_FREE size_t *places = calloc(count + 1, sizeof *places); /* in each one's queue */
    if (!sorted || !places)
        return fail_memory();
    size_t listed = 0;
    for (size_t i = 0; i < count; i++) {
        ret_standings[i] = RETENTION_KEPT;
        if (infos[i].kind && !infos[i].for_dump)
            sorted[listed++] = &infos[i];
    }

    qsort_r(sorted, listed, sizeof(info_pointer), newest_first_in_groups,
            &(struct grouping){compare_queues});
    for (size_t i = 0, newer = 0, dumps = 0; i < listed; i++) {
        size_t number = (size_t)(sorted[i] - infos);
        bool counts = !are_broken || !are_broken[number];
        if (i && compare_queues(sorted[i - 1], sorted[i]) != 0)
            newer = dumps = 0;
        places[number] = newer;
        if (sorted[i]->kind == SNAPSHOT_PROCESS && !dumps)
            ret_standings[number] = RETENTION_LAST_DUMP;
        else if (retention.count && newer >= retention.count)
            ret_standings[number] = RETENTION_SURPLUS;
        newer += counts;
        dumps += counts && sorted[i]->kind == SNAPSHOT_PROCESS;
    }

    qsort_r(sorted, listed, sizeof(info_pointer), newest_first_in_groups,
            &(struct grouping){compare_owners});
    for (size_t i = 0, newer = 0; i < listed; i++) {
        size_t number = (size_t)(sorted[i] - infos);
        if (i && compare_owners(sorted[i - 1], sorted[i]) != 0)
            newer = 0;
        if (ret_standings[number] == RETENTION_SURPLUS && newer < retention.floor &&
            (places[number] / retention.floor < retention.count || is_running(sorted[i]->pid)))
            ret_standings[number] = RETENTION_KEPT;
        newer += !are_broken || !are_broken[number];
    }
    return 0;
}

int retention_apply(struct store *store, struct retention retention, info_pointer fresh,
                    bool (*counts)(info_pointer info)) {
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t listed, count = 0;
    TRY(store_list(store, NULL, NULL, &infos, &listed));
    for (size_t i = 0; i < listed; i++)
        if (compare_series(&infos[i], fresh) == 0 && (!counts || counts(&infos[i])))
            infos[count++] = infos[i];

    AUTO_FREE enum retention_verdict *standings = calloc(count + 1, sizeof *standings);
    TRY(standings ? retention_judge(retention, infos, NULL, count, standings) : fail_memory());
    int forgotten = 0;
    for (size_t i = 0; i < count; i++) {
        if (standings[i] != RETENTION_SURPLUS || strcmp(infos[i].id, fresh->id) == 0)
            continue;
        int result = store_forget(store, infos[i].id);
        if (result != -OUTCOME_REFUSED)
            TRY(result);
        forgotten += result == 0;
    }
    return forgotten;
}
