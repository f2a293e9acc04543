/* Pairs each GPU of the host that made a dump with one of this host's. */
#include <ctype.h>
#include <strings.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/gpu/devices.h"

/* Some of this host's GPUs, in order of preference. */
struct choice {
    const struct gpu *gpus[CONTROL_GPUS_MAX];
    size_t count;
};

struct pairing {
    const struct gpus *here;
    bool taken[CONTROL_GPUS_MAX]; /* for each of `here` */
    struct gpus known;
    struct source {
        bool used;
        uint64_t needed_bytes;
        const struct gpu *target;
    } sources[CONTROL_GPUS_MAX]; /* for each of `known` */
    size_t share_sources[SHARES_MAX];
};

struct identity {
    char text[256];
};

static struct identity identity(const struct gpu *gpu) {
    struct identity result;
    (void)snprintf(result.text, sizeof result.text, "%s (compute capability %u.%u, %s, at %s)",
                   gpu->name, gpu->capability / 10, gpu->capability % 10, uuid_text(gpu->uuid).text,
                   gpu->bus);
    return result;
}

static bool is_same_gpu(const struct gpu *a, const struct gpu *b) {
    return memcmp(&a->uuid, &b->uuid, sizeof a->uuid) == 0;
}

static bool is_same_model(const struct gpu *a, const struct gpu *b) {
    return strcmp(a->name, b->name) == 0 && a->capability == b->capability;
}

/* By an index, or by as much of a UUID as tells it from the others. */
static const struct gpu *gpu_named(const struct gpus *gpus, const char *word) {
    char *end;
    unsigned long index = strtoul(word, &end, 10);
    if (isdigit((unsigned char)*word) && !*end)
        return index < gpus->count ? &gpus->items[index] : NULL;

    size_t skipped = strncasecmp(word, "GPU-", strlen("GPU-")) ? strlen("GPU-") : 0;
    const struct gpu *found = NULL;
    for (size_t i = 0; i < gpus->count; i++) {
        if (strncasecmp(uuid_text(gpus->items[i].uuid).text + skipped, word, strlen(word)))
            continue;
        if (found)
            return NULL;
        found = &gpus->items[i];
    }
    return found;
}

/* Stops at a word that names no GPU, as the driver does, and then returns false. */
static bool choice_read(const struct gpus *gpus, const char *list, struct choice *choice) {
    AUTO_FREE char *words = must(strdup(list));
    for (char *rest = words, *word; (word = strtok_r(rest, ", \t", &rest));) {
        const struct gpu *gpu = gpu_named(gpus, word);
        if (!gpu || choice->count == CONTROL_GPUS_MAX)
            return false;
        choice->gpus[choice->count++] = gpu;
    }
    return true;
}

static struct choice choice_of_all(const struct gpus *gpus) {
    struct choice choice = {.count = gpus->count};
    for (size_t i = 0; i < gpus->count; i++)
        choice.gpus[i] = &gpus->items[i];
    return choice;
}

static int read_allowed(const struct gpus *here, const char *device, struct choice *allowed) {
    if (!here->count)
        return fail(OUTCOME_REFUSED, "this host has no GPU");
    if (device) {
        if (choice_read(here, device, allowed) && allowed->count)
            return 0;
        return fail(OUTCOME_REFUSED,
                    "--device '%s' names no GPU here; give an index from 0 to %zu, or a UUID such "
                    "as %s",
                    device, here->count - 1, uuid_text(here->items[0].uuid).text);
    }
    if (gpus_visible())
        (void)choice_read(here, gpus_visible(), allowed);
    else
        *allowed = choice_of_all(here);
    if (!allowed->count)
        return fail(OUTCOME_REFUSED, "CUDA_VISIBLE_DEVICES='%s' hides every GPU", gpus_visible());
    return 0;
}

int placement_list_allowed(const char *device, struct gpus *ret_gpus) {
    struct gpus here;
    struct choice allowed = {0};
    TRY(gpus_read(&here));
    TRY(read_allowed(&here, device, &allowed));
    for (ret_gpus->count = 0; ret_gpus->count < allowed.count; ret_gpus->count++)
        ret_gpus->items[ret_gpus->count] = *allowed.gpus[ret_gpus->count];
    return 0;
}

static int read_share(struct pairing *pairing, size_t member, json_t *json,
                      struct placement *placement) {
    const char *uuid;
    struct share share = {.member = member};
    if (placement->share_count == SHARES_MAX)
        return fail(OUTCOME_REFUSED, "its processes use GPUs over %d times in all", SHARES_MAX);
    if (json_unpack(json, "{sssIsI}", "gpu", &uuid, "device", &share.known_as, "needed_bytes",
                    &share.needed_bytes) < 0)
        return fail(OUTCOME_DAMAGED, "the snapshot's list of GPU processes is malformed");
    const struct gpu *gpu = gpu_named(&pairing->known, uuid);
    if (!gpu)
        return fail(OUTCOME_REFUSED, "it was dumped on %s, which snapctl could not see", uuid);
    size_t source = pairing->share_sources[placement->share_count] =
        (size_t)(gpu - pairing->known.items);
    pairing->sources[source].used = true;
    pairing->sources[source].needed_bytes += share.needed_bytes;
    placement->shares[placement->share_count++] = share;
    return 0;
}

static int read_members(struct pairing *pairing, const json_t *members,
                        struct placement *placement) {
    for (size_t member = 0; member < json_array_size(members); member++) {
        const json_t *shares = json_object_get(json_array_get(members, member), "shares");
        for (size_t i = 0; i < MAX(json_array_size(shares), 1); i++)
            TRY(read_share(pairing, member, json_array_get(shares, i), placement));
    }
    return 0;
}

/* Gives a target to each source GPU that lacks one, among the used ones or among the others. */
static void pair_by(struct pairing *pairing, bool used, const struct choice *choice,
                    bool (*suits)(const struct gpu *, const struct gpu *)) {
    for (size_t i = 0; i < pairing->known.count; i++) {
        struct source *source = &pairing->sources[i];
        for (size_t k = 0; k < choice->count && source->used == used && !source->target; k++) {
            const struct gpu *gpu = choice->gpus[k];
            bool *taken = &pairing->taken[gpu - pairing->here->items];
            if (!*taken && suits(&pairing->known.items[i], gpu) &&
                source->needed_bytes <= gpu->bytes) {
                *taken = true;
                source->target = gpu;
            }
        }
    }
}

static void pair(struct pairing *pairing, bool used, const struct choice *choice) {
    pair_by(pairing, used, choice, is_same_gpu);
    pair_by(pairing, used, choice, is_same_model);
}

static int refuse_source(const struct gpu *old, const struct source *source,
                         const struct choice *allowed) {
    const struct gpu *alike = NULL;
    for (size_t i = 0; i < allowed->count && !alike; i++)
        alike = is_same_model(old, allowed->gpus[i]) ? allowed->gpus[i] : NULL;
    if (!alike)
        return fail(OUTCOME_REFUSED,
                    "it was dumped on %s, and needs that model; this is %s; dump the program again "
                    "on this one",
                    identity(old).text, identity(allowed->gpus[0]).text);
    if (source->needed_bytes > alike->bytes)
        return fail(OUTCOME_REFUSED, "it needs %s of GPU memory, and %s has %s",
                    size_text(source->needed_bytes).text, identity(alike).text,
                    size_text(alike->bytes).text);
    return fail(OUTCOME_REFUSED, "it uses several GPUs, and none is left to stand in for %s",
                identity(old).text);
}

static void note_caveat(const struct gpu *old, const struct gpu *new, struct placement *placement) {
    if (strcasecmp(old->bus, new->bus) != 0)
        (void)snprintf(placement->caveat, sizeof placement->caveat,
                       "the GPU's PCI bus id was %s (%s), and is now %s (%s); a library that "
                       "remembers it, such as NCCL, may not find the GPU",
                       old->bus, uuid_text(old->uuid).text, new->bus, uuid_text(new->uuid).text);
}

/* The driver takes no map, or one with a pair for every GPU that it knew, used or not. */
static int write_moves(const struct pairing *pairing, struct gpu_moves *moves) {
    bool any_moves = false, a_used_one_moves = false;
    for (size_t i = 0; i < pairing->known.count; i++) {
        const struct gpu *old = &pairing->known.items[i], *new = pairing->sources[i].target;
        if (!new)
            continue;
        any_moves |= !is_same_gpu(old, new);
        a_used_one_moves |= !is_same_gpu(old, new) && pairing->sources[i].used;
        moves->pairs[moves->count].from = old->uuid;
        moves->pairs[moves->count++].to = new->uuid;
    }
    bool complete = moves->count == pairing->known.count;
    if (!complete && a_used_one_moves)
        return fail(OUTCOME_REFUSED,
                    "to move it, the driver needs a GPU of the same model for each of the %zu that "
                    "its host had, and this one has %u; dump it in a container that is given only "
                    "the GPUs that it uses",
                    pairing->known.count, moves->count);
    int ability = any_moves ? driver_check_moves() : 0;
    if (a_used_one_moves)
        TRY(ability);
    if (!complete || !any_moves || ability < 0)
        moves->count = 0;
    return 0;
}

int placement_choose(const json_t *metadata, const char *device, struct placement *ret_placement) {
    struct gpus here;
    int result = gpus_read(&here);
    if (result == -OUTCOME_FAILED)
        return fail(OUTCOME_REFUSED, "this host has no GPU that works: %s", failure_text());
    TRY(result);
    struct pairing pairing = {.here = &here};
    struct choice allowed = {0}, all = choice_of_all(&here);
    TRY(gpus_from_json(json_object_get(json_object_get(metadata, "host"), "gpus"), &pairing.known));
    *ret_placement = (struct placement){0};
    TRY(read_members(&pairing, json_object_get(metadata, "members"), ret_placement));
    TRY(read_allowed(&here, device, &allowed));
    pair(&pairing, true, &allowed);
    pair(&pairing, false, &all);

    for (size_t i = 0; i < ret_placement->share_count; i++) {
        const struct gpu *old = &pairing.known.items[pairing.share_sources[i]];
        const struct source *source = &pairing.sources[pairing.share_sources[i]];
        if (!source->target)
            return refuse_source(old, source, &allowed);
        ret_placement->shares[i].device = source->target->device;
        note_caveat(old, source->target, ret_placement);
    }
    return write_moves(&pairing, &ret_placement->moves);
}
