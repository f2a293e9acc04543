/* Whether a snapshot's packs are whole. Each pack is looked at once. */
#include "common/base/failure.h"
#include "common/store/usage.h"

struct checking {
    const struct usage *usage;
    const struct usage_entry *entry;
    bool is_fresh;
    enum pack_health wanted;
};

static enum pack_health wanted_of(const struct checking *job, const struct usage_pack *pack) {
    return job->is_fresh && pack->namers == 1 ? PACK_SEEMS_WHOLE : job->wanted;
}

static bool is_unsettled(const struct checking *job, const struct usage_pack *pack) {
    return pack->health < wanted_of(job, pack);
}

static int check_pack(void *context, size_t number) {
    const struct checking *job = context;
    struct usage_pack *pack = usage_pack_of(job->usage, job->entry, number);
    if (!is_unsettled(job, pack))
        return 0;
    if (job->usage->gives_up && job->usage->gives_up())
        return fail(OUTCOME_RETRY, "checking the snapshots was cut short");
    enum pack_health wanted = wanted_of(job, pack);
    int is_whole = pack_is_whole(job->usage->store, &pack->ref, wanted == PACK_WHOLE);
    TRY(is_whole);
    pack->health = is_whole ? wanted : PACK_DAMAGED;
    return 0;
}

static int check(struct checking job) {
    const struct usage_entry *entry = job.entry;
    size_t unsettled = 0;
    if (entry->lacks_data)
        return 0;
    for (size_t i = 0; i < entry->use_count; i++)
        unsettled += is_unsettled(&job, usage_pack_of(job.usage, entry, i));
    if (unsettled) {
        unsigned threads = job.wanted == PACK_WHOLE ? worker_count(unsettled) : 1;
        TRY(run_each(entry->use_count, threads, check_pack, &job));
    }
    for (size_t i = 0; i < entry->use_count; i++)
        if (usage_pack_of(job.usage, entry, i)->health == PACK_DAMAGED)
            return 0;
    return 1;
}

int usage_seems_whole(struct usage *usage, const struct usage_entry *entry) {
    return check((struct checking){usage, entry, false, PACK_SEEMS_WHOLE});
}

int usage_is_whole(struct usage *usage, const struct usage_entry *entry, bool is_fresh) {
    return check((struct checking){usage, entry, is_fresh, PACK_WHOLE});
}
