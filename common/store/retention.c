#include "common/store/retention.h"

#include "common/base/failure.h"
#include "common/base/util.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

typedef struct usage_entry *entry_pointer;

static int compare_pids(const struct snapshot_info *a, const struct snapshot_info *b) {
    return a->pid != b->pid ? ORDER(a->pid, b->pid) : strcmp(a->command, b->command);
}

/* A suspend's snapshot may not be on disk, so it must not displace one that is. It is of little use
 * once its process has ended, so all the runs of a command share a queue for them. */
static int compare_queues(entry_pointer a, entry_pointer b) {
    if (a->info.for_suspend != b->info.for_suspend)
        return ORDER(a->info.for_suspend, b->info.for_suspend);
    if (a->info.tag[0] || b->info.tag[0])
        return strcmp(a->info.tag, b->info.tag);
    if (a->info.for_suspend)
        return strcmp(a->info.command, b->info.command);
    if (lineage_is_known(&a->lineage) || lineage_is_known(&b->lineage))
        return ORDER(a->lineage.first_process, b->lineage.first_process);
    return compare_pids(&a->info, &b->info);
}

static int newest_first_in_queues(const void *left, const void *right) {
    entry_pointer a = *(const entry_pointer *)left, b = *(const entry_pointer *)right;
    int order = compare_queues(a, b);
    return order ? order : ORDER(b, a);
}

static bool is_dump(entry_pointer entry) {
    return entry->info.kind == SNAPSHOT_PROCESS;
}

enum kinship {
    KIN_SAME,      /* the newer snapshot is from the same process */
    KIN_SUCCESSOR, /* from a copy that went on from it, or from a later run */
    KIN_CLONE,     /* from a copy that went its own way */
    KIN_PEER,      /* from a process that ran beside it, such as another rank */
};

static enum kinship kinship_of(entry_pointer newer, entry_pointer older) {
    const struct lineage *ours = &newer->lineage, *theirs = &older->lineage;
    if (!lineage_is_known(ours) || !lineage_is_known(theirs))
        return compare_pids(&newer->info, &older->info) == 0 ? KIN_SAME : KIN_SUCCESSOR;
    for (size_t i = 0; i < LINEAGE_DEPTH; i++) {
        const struct generation *ancestor = &ours->generations[i];
        if (ancestor->process == theirs->generations->process &&
            (!is_dump(older) || theirs->generations->dumps <= ancestor->dumps))
            return i ? KIN_SUCCESSOR : KIN_SAME;
    }
    if (older->info.for_suspend || ours->started_ns > older->info.created_ns)
        return KIN_SUCCESSOR;
    return ours->first_process == theirs->first_process ? KIN_CLONE : KIN_PEER;
}

/* A lineage that is full has lost its start, and so may go on from any of the family. */
static bool may_descend(entry_pointer entry) {
    return entry->lineage.generations[LINEAGE_DEPTH - 1].process != 0;
}

struct judge {
    struct usage *usage;
    struct retention retention;
    entry_pointer fresh;
    entry_pointer *sorted;
    size_t count;
};

static void judge_free(struct judge *judge) {
    free(judge->sorted);
}

/* A dump has the lineage of its oldest member, and a tree's members may come and go. So its earlier
 * dumps count as those of the member that was the oldest in its newest. */
static int unite_trees(struct usage *usage) {
    CLEANUP(index_free) struct index trees = {0};
    for (size_t i = usage->count; i-- > 0;) {
        entry_pointer entry = &usage->entries[i];
        if (!entry->lineage.tree)
            continue;
        struct location tree = {hash_of(&entry->lineage.tree, sizeof entry->lineage.tree),
                                .pack = (uint32_t)i};
        TRY(index_reserve(&trees, 1));
        entry_pointer newest = &usage->entries[index_add(&trees, &tree)->pack];
        if (entry->lineage.generations->process == newest->lineage.generations->process)
            continue;
        entry->lineage = newest->lineage;
        entry->lineage.generations->dumps = 0;
        entry->is_running = newest->is_running;
    }
    return 0;
}

static int judge_start(struct judge *judge) {
    struct usage *usage = judge->usage;
    TRY(unite_trees(usage));
    const char *fresh = judge->retention.fresh;
    entry_pointer end = usage->entries + usage->count;
    judge->sorted = calloc(usage->count + 1, sizeof(entry_pointer));
    if (!judge->sorted)
        return fail_memory();
    for (entry_pointer entry = usage->entries; fresh && entry < end; entry++)
        if (strcmp(entry->info.id, fresh) == 0)
            judge->fresh = entry;
    for (entry_pointer entry = usage->entries; entry < end; entry++)
        if (usage_is_listed(entry) && !entry->is_dropped &&
            (!fresh || (judge->fresh && compare_queues(entry, judge->fresh) == 0)))
            judge->sorted[judge->count++] = entry;
    qsort(judge->sorted, judge->count, sizeof(entry_pointer), newest_first_in_queues);
    return 0;
}

/* That one sees to its own snapshots, and may be in the midst of a round. */
static bool is_anothers(const struct judge *judge, entry_pointer entry) {
    return judge->fresh && entry->is_running && kinship_of(judge->fresh, entry) != KIN_SAME;
}

/* Rot shows only in reading, so the one that takes another's place is read. What has just been
 * written or reread is spared that. */
static int can_replace(const struct judge *judge, entry_pointer newer, entry_pointer older) {
    bool is_fresh = newer == judge->fresh;
    if (is_anothers(judge, older) || (is_fresh && (is_dump(newer) || newer->info.for_suspend)))
        return usage_seems_whole(judge->usage, newer);
    return usage_is_whole(judge->usage, newer, is_fresh);
}

/* Whether one of the `count` newer snapshots of its queue, newest first, can take its place. */
static int is_replaced(const struct judge *judge, entry_pointer entry, const entry_pointer *newer,
                       size_t count) {
    int result = 0;
    for (size_t i = 0; i < count && result == 0; i++) {
        enum kinship kinship = kinship_of(newer[i], entry);
        if ((kinship == KIN_SAME || (kinship == KIN_SUCCESSOR && !entry->is_running)) &&
            (is_dump(newer[i]) || !is_dump(entry)))
            result = can_replace(judge, newer[i], entry);
    }
    return result;
}

static int is_outnumbered(const struct judge *judge, entry_pointer entry,
                          const entry_pointer *newer, size_t count) {
    uint64_t wanted = judge->retention.count, whole = 0, own = 0;
    bool keeps_two = judge->retention.keeps_two || is_anothers(judge, entry);
    for (size_t i = 0; i < count && count >= wanted; i++) {
        enum kinship kinship = kinship_of(newer[i], entry);
        if (kinship == KIN_CLONE && !may_descend(newer[i]))
            continue;
        int counts = usage_seems_whole(judge->usage, newer[i]);
        TRY(counts);
        whole += (uint64_t)counts;
        own += counts && kinship == KIN_SAME;
        if (whole >= wanted &&
            (!keeps_two || own >= 2 || (!entry->is_running && whole / 2 >= wanted)))
            return 1;
    }
    return 0;
}

typedef int entry_judge(const struct judge *judge, entry_pointer entry, const entry_pointer *newer,
                        size_t count);

static int judge_each(struct usage *usage, struct retention retention, entry_judge *decide) {
    CLEANUP(judge_free) struct judge judge = {usage, .retention = retention};
    TRY(judge_start(&judge));
    for (size_t i = 0, first = 0; i < judge.count; i++) {
        if (compare_queues(judge.sorted[first], judge.sorted[i]) != 0)
            first = i;
        TRY(decide(&judge, judge.sorted[i], judge.sorted + first, i - first));
    }
    return 0;
}

static int drop_if_surplus(const struct judge *judge, entry_pointer entry,
                           const entry_pointer *newer, size_t count) {
    /* The members of a job look for pins at the same time, and each look is like a pin. */
    if (entry->naming || (judge->fresh ? entry == judge->fresh : entry->is_pinned))
        return 0;
    int result = is_outnumbered(judge, entry, newer, count);
    if (result == 1)
        result = is_replaced(judge, entry, newer, count);
    if (result == 1)
        usage_set_dropped(judge->usage, entry, true);
    return result;
}

int retention_choose(struct usage *usage, struct retention retention) {
    return retention.count ? judge_each(usage, retention, drop_if_surplus) : 0;
}

static int mark_if_last_dump(const struct judge *judge, entry_pointer entry,
                             const entry_pointer *newer, size_t count) {
    int result = is_dump(entry) ? is_replaced(judge, entry, newer, count) : 1;
    entry->is_last_dump = result == 0;
    return result;
}

int retention_find_last_dumps(struct usage *usage) {
    return judge_each(usage, (struct retention){0}, mark_if_last_dump);
}

int retention_apply(struct store *store, struct retention retention) {
    AUTO_USAGE struct usage usage = {.gives_up = retention.gives_up};
    TRY(usage_read(&usage, store));
    TRY(retention_choose(&usage, retention));
    int forgotten = 0;
    for (size_t i = 0; i < usage.count; i++) {
        if (!usage.entries[i].is_dropped)
            continue;
        int result = store_forget_unless(store, &usage.entries[i].info, NAMING_FORMER);
        if (result != -OUTCOME_REFUSED)
            TRY(result);
        forgotten += result == 0;
    }
    return forgotten;
}
