#include "shim/core/blockers.h"

#include <stdarg.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "common/base/util.h"

static const struct description {
    enum blocked blocked;
    bool ends_with_context;
    const char *text, *remedy;
} descriptions[BLOCKER_KINDS] = {
#define BLOCKER(name, ...) {__VA_ARGS__},
#include "shim/core/blocker_list.h"
#undef BLOCKER
};

struct live {
    uint64_t key;
    unsigned count;
    CUcontext context;
    UT_hash_handle hh;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kind_state {
    struct live *live;
    bool for_good;
    char detail[96];
} kind_states[BLOCKER_KINDS];

static void add_line(char *lines, size_t size, const char *line) {
    size_t used = strlen(lines);
    if (!strstr(lines, line))
        (void)snprintf(lines + used, size - used, "%s%s", used ? "\n" : "", line);
}

void reasons_add(struct reasons *reasons, enum blocked blocked, const char *format, ...) {
    char line[REASONS_SIZE / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    for (unsigned feature = 0; feature < FEATURE_COUNT; feature++)
        if (blocked >> feature & 1)
            add_line(reasons->against[feature], REASONS_SIZE, line);
}

void reasons_list(const struct reasons *reasons, char *ret_lines, size_t size) {
    struct reasons copy = *reasons;
    *ret_lines = 0;
    for (unsigned feature = 0; feature < FEATURE_COUNT; feature++)
        for (char *rest = copy.against[feature], *line; (line = strsep(&rest, "\n"));)
            add_line(ret_lines, size, line);
}

int reasons_refuse(const char *lines, const char *what) {
    failure_set("cannot %s: ", what);
    for (const char *line = lines; *line;) {
        int length = (int)strcspn(line, "\n");
        failure_set("%s%.*s%s", failure_text(), length, line, line[length] ? "; " : "");
        line += length + (line[length] != 0);
    }
    return -OUTCOME_REFUSED;
}

static void keep_detail(struct kind_state *entry, const char *detail) {
    if (!entry->for_good)
        (void)snprintf(entry->detail, sizeof entry->detail, "%s", detail);
}

void blocker_add(enum blocker kind, uint64_t key, const char *call) {
    CUcontext context = NULL;
    (void)driver.cuCtxGetCurrent(&context);

    LOCK_SCOPE(&lock);
    struct kind_state *entry = &kind_states[kind];
    keep_detail(entry, call);
    struct live *live = NULL;
    HASH_FIND(hh, entry->live, &key, sizeof key, live);
    if (!live && (live = calloc(1, sizeof *live))) {
        *live = (struct live){.key = key, .context = context};
        HASH_ADD(hh, entry->live, key, sizeof key, live);
    }
    if (live && live->hh.tbl)
        live->count++;
    else
        kind_states[BLOCKER_NO_MEMORY].for_good = true;
}

static void drop(struct kind_state *entry, struct live *live) {
    HASH_DEL(entry->live, live);
    free(live);
}

void blocker_remove(enum blocker kind, uint64_t key) {
    LOCK_SCOPE(&lock);
    struct live *live = NULL;
    HASH_FIND(hh, kind_states[kind].live, &key, sizeof key, live);
    if (live && --live->count == 0)
        drop(&kind_states[kind], live);
}

void blockers_remove_range(enum blocker kind, uint64_t start, uint64_t size) {
    for (uint64_t offset = 0; offset < size; offset += GRANULE) /* no mapping starts in between */
        blocker_remove(kind, start + offset);
}

void blockers_end_context(CUcontext context) {
    LOCK_SCOPE(&lock);
    for (size_t kind = 0; kind < BLOCKER_KINDS; kind++) {
        struct live *live, *next;
        HASH_ITER(hh, kind_states[kind].live, live, next)
            if (descriptions[kind].ends_with_context && live->context == context)
                drop(&kind_states[kind], live);
    }
}

void blocker_note(enum blocker kind, const char *detail) {
    LOCK_SCOPE(&lock);
    keep_detail(&kind_states[kind], detail);
    kind_states[kind].for_good = true;
}

bool blocker_is_live(enum blocker kind) {
    LOCK_SCOPE(&lock);
    return kind_states[kind].live || kind_states[kind].for_good;
}

int blockers_visit(enum blocker kind, blocker_visitor *visit, void *argument) {
    LOCK_SCOPE(&lock);
    for (const struct live *live = kind_states[kind].live; live; live = live->hh.next)
        TRY(visit(live->key, live->context, argument));
    return 0;
}

void blockers_describe(struct reasons *reasons) {
    LOCK_SCOPE(&lock);
    for (size_t kind = 0; kind < BLOCKER_KINDS; kind++) {
        const struct description *description = &descriptions[kind];
        const struct kind_state *entry = &kind_states[kind];
        char count[32] = "";
        if (!entry->for_good && !entry->live)
            continue;
        if (!entry->for_good)
            (void)snprintf(count, sizeof count, "%u live, from ", HASH_COUNT(entry->live));
        reasons_add(reasons, description->blocked, "%s (%s%s)%s%s", description->text, count,
                    entry->detail, *description->remedy ? ": " : "", description->remedy);
    }
}
