/* Lists snapshots, and finds one by the names that people use. */
#include <stdio.h>
#include <string.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"
#include "common/store/names.h"

#define DECIMAL_DIGITS "0123456789"
#define SHORT_PREFIX_DIGITS 4
#define PREFIX_DIGITS 8

int snapshot_compare_age(const void *left, const void *right) {
    const struct snapshot_info *a = left;
    const struct snapshot_info *b = right;
    if (a->created_ns != b->created_ns)
        return a->created_ns < b->created_ns ? -1 : 1;
    return strcmp(a->id, b->id);
}

struct listing {
    struct snapshot_info *infos;
    size_t count, capacity;
    void (*on_damage)(const char *id, void *context);
    void *context;
};

static int list_one(void *context, const char *id, int result, const struct manifest *manifest) {
    struct listing *listing = context;
    if (result < 0) {
        if (listing->on_damage)
            listing->on_damage(id, listing->context);
        return 0;
    }
    if (manifest->info.for_dump)
        return 0;
    TRY(array_reserve(&listing->infos, &listing->capacity, listing->count + 1,
                      sizeof *listing->infos));
    listing->infos[listing->count++] = manifest->info;
    return 0;
}

int store_list(struct store *store, void (*on_damage)(const char *id, void *context), void *context,
               struct snapshot_info **ret_infos, size_t *ret_count) {
    struct listing listing = {.on_damage = on_damage, .context = context};
    int result = manifest_each(store, list_one, &listing);
    if (result < 0) {
        free(listing.infos);
        return result;
    }
    if (listing.count)
        qsort(listing.infos, listing.count, sizeof *listing.infos, snapshot_compare_age);
    *ret_infos = listing.infos;
    *ret_count = listing.count;
    return 0;
}

/* Or a tag that the store lacks would stand for some other snapshot. So a short prefix must not
 * read as a word, a number or a model's size: beef, 2024, 405b. */
static bool can_be_prefix(const char *name) {
    const char *rest = name + strspn(name, DECIMAL_DIGITS);
    bool reads_as_tag = !strpbrk(name, DECIMAL_DIGITS) || !*rest || strcasecmp(rest, "b") == 0;
    return strlen(name) >= (reads_as_tag ? PREFIX_DIGITS : SHORT_PREFIX_DIGITS);
}

struct search {
    const char *name;
    struct name named;
    struct snapshot_info newest;   /* of those that the name stands for as a tag, or "latest" */
    size_t prefix_count;           /* of ids that start with the name */
    struct snapshot_info prefixed; /* the last of those */
    int result;                    /* of reading it */
    char text[FAILURE_TEXT_MAX];
    size_t unreadable_count;
};

static int search_one(void *context, const char *id, int result, const struct manifest *manifest) {
    struct search *search = context;
    if (result == 0 && manifest->info.for_dump && strcasecmp(id, search->name) != 0)
        return 0;
    search->unreadable_count += result < 0;
    if (strncasecmp(id, search->name, strlen(search->name)) == 0) {
        search->prefix_count++;
        search->result = result;
        if (result < 0)
            (void)snprintf(search->text, sizeof search->text, "%s", failure_text());
        else
            search->prefixed = manifest->info;
    }
    if (result == 0 &&
        (strcmp(search->name, "latest") == 0 || name_covers(&search->named, &manifest->info)) &&
        snapshot_compare_age(&manifest->info, &search->newest) > 0)
        search->newest = manifest->info;
    return 0;
}

int store_find(struct store *store, const char *name, struct snapshot_info *ret_info) {
    if (!name[0])
        return fail(OUTCOME_USAGE, "the snapshot's name is empty");
    struct search search = {.name = name};
    TRY(name_read(store, name, &search.named));
    TRY(manifest_each(store, search_one, &search));

    bool is_full_id = search.prefix_count && strlen(name) == ID_DIGITS;
    if (search.newest.id[0] && !is_full_id) {
        *ret_info = search.newest;
        return 0;
    }
    if (search.named.id[0] && !is_full_id)
        return name_fail_lost(store, &search.named);
    if (search.prefix_count == 0 && search.unreadable_count)
        return fail(strcmp(name, "latest") == 0 ? OUTCOME_DAMAGED : OUTCOME_MISSING,
                    "no readable snapshot in %s is '%s'; `snapctl list` names the unreadable ones",
                    store->path, name);
    if (search.prefix_count == 0)
        return fail(OUTCOME_MISSING, "there is no snapshot '%s' in %s", name, store->path);
    if (!can_be_prefix(name))
        return fail(OUTCOME_MISSING,
                    "no snapshot in %s has the tag '%s'; for an id, give at least %d digits",
                    store->path, name, PREFIX_DIGITS);
    if (search.prefix_count > 1)
        return fail(OUTCOME_USAGE,
                    "'%s' is ambiguous: the ids of %zu snapshots start with it; give more digits",
                    name, search.prefix_count);
    if (search.result < 0)
        return fail(-search.result, "%s", search.text);
    *ret_info = search.prefixed;
    return 0;
}
