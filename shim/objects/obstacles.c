#include "shim/objects/obstacles.h"

#include <stdarg.h>
#include <stdio.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "common/base/util.h"

static const struct description {
    const char *text;
    enum bars bars;
    bool ends_with_context;
} descriptions[OBSTACLE_KINDS] = {
    [OBSTACLE_MANAGED] = {"managed memory", BARS_ALL, true},
    [OBSTACLE_POOL_BLOCK] = {"memory from a stream-ordered pool", BARS_ALL_BUT_DRIVER, false},
    [OBSTACLE_VMM_HANDLE] = {"VMM memory that is compressed, on the host, for a fabric or imported",
                             BARS_ALL_BUT_DRIVER, false},
    [OBSTACLE_VMM_MAPPING] = {"mappings of such VMM memory", BARS_ALL_BUT_DRIVER, false},
    [OBSTACLE_ARRAY] = {"CUDA arrays", BARS_ALL_BUT_DRIVER, true},
    [OBSTACLE_IMPORTED] = {"memory imported from another process or API", BARS_ALL, true},
    [OBSTACLE_OUTSIDE_ARENA] = {"memory outside the arena, which GPUSNAP_ARENA moves",
                                BARS_ALL_BUT_DRIVER, true},
    [OBSTACLE_GRAPH_MEMORY] = {"memory that a graph allocates", BARS_ALL_BUT_DRIVER, false},
    [OBSTACLE_UNSAVED_CALL] = {"a call that may bring memory that cannot be saved", BARS_ALL,
                               false},
    [OBSTACLE_NO_MEMORY] = {"an object that there was no host memory to log", BARS_ALL, false},
    [OBSTACLE_UNSEEN_OBJECT] = {"an object that is not in the log", BARS_SAVING, false},
    [OBSTACLE_SHARED] = {"an object that is shared with another process or API", BARS_ENGINES,
                         false},
    [OBSTACLE_POOL] = {"a stream-ordered memory pool", BARS_REPLAY, false},
    [OBSTACLE_GRAPH] = {"CUDA graphs", BARS_REPLAY, false},
    [OBSTACLE_GRAPH_EXEC] = {"instantiated CUDA graphs", BARS_REPLAY, true},
    [OBSTACLE_TEXTURE] = {"texture objects", BARS_REPLAY, true},
    [OBSTACLE_SURFACE] = {"surface objects", BARS_REPLAY, true},
    [OBSTACLE_LINKER] = {"an open linker", BARS_REPLAY, true},
    [OBSTACLE_UNLOGGED_CALL] = {"a call whose effect is not logged", BARS_REPLAY, false},
    [OBSTACLE_NEWER_CALL] = {"a call that is newer than this gpusnap", BARS_REPLAY, false},
    [OBSTACLE_UNWRAPPED] = {"driver functions that cannot be intercepted", BARS_ENGINES, false},
};

struct live {
    uint64_t key;
    unsigned count;
    CUcontext context;
    UT_hash_handle hh;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct standing {
    struct live *live;
    bool for_good;
    char detail[96];
} standing[OBSTACLE_KINDS];

void reasons_add(struct reasons *reasons, enum bars bars, const char *format, ...) {
    char line[REASONS_SIZE / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    for (unsigned means = 0; means < MEANS_COUNT; means++) {
        char *text = reasons->against[means];
        size_t used = strlen(text);
        if (bars >> means & 1 && !strstr(text, line))
            (void)snprintf(text + used, REASONS_SIZE - used, "%s%s", used ? "\n" : "", line);
    }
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

static void keep_detail(struct standing *entry, const char *detail) {
    if (!entry->for_good)
        (void)snprintf(entry->detail, sizeof entry->detail, "%s", detail);
}

void obstacle_add(enum obstacle kind, uint64_t key, const char *call) {
    CUcontext context = NULL;
    (void)driver.cuCtxGetCurrent(&context);

    LOCK_SCOPE(&lock);
    struct standing *entry = &standing[kind];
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
        entry->for_good = true; /* with no memory to follow it, assume that it never ends */
}

static void drop(struct standing *entry, struct live *live) {
    HASH_DEL(entry->live, live);
    free(live);
}

void obstacle_remove(enum obstacle kind, uint64_t key) {
    LOCK_SCOPE(&lock);
    struct live *live = NULL;
    HASH_FIND(hh, standing[kind].live, &key, sizeof key, live);
    if (live && --live->count == 0)
        drop(&standing[kind], live);
}

void obstacles_remove_range(enum obstacle kind, uint64_t start, uint64_t size) {
    const uint64_t granule = 2 * MIB; /* no mapping starts between two of these */
    for (uint64_t offset = 0; offset < size; offset += granule)
        obstacle_remove(kind, start + offset);
}

void obstacles_end_context(CUcontext context) {
    LOCK_SCOPE(&lock);
    for (size_t kind = 0; kind < OBSTACLE_KINDS; kind++) {
        struct live *live, *next;
        HASH_ITER(hh, standing[kind].live, live, next)
            if (descriptions[kind].ends_with_context && live->context == context)
                drop(&standing[kind], live);
    }
}

void obstacle_note(enum obstacle kind, const char *detail) {
    LOCK_SCOPE(&lock);
    keep_detail(&standing[kind], detail);
    standing[kind].for_good = true;
}

void obstacles_describe(struct reasons *reasons) {
    LOCK_SCOPE(&lock);
    for (size_t kind = 0; kind < OBSTACLE_KINDS; kind++) {
        const struct description *description = &descriptions[kind];
        const struct standing *entry = &standing[kind];
        if (entry->for_good)
            reasons_add(reasons, description->bars, "%s (%s)", description->text, entry->detail);
        else if (entry->live)
            reasons_add(reasons, description->bars, "%s (%u live, from %s)", description->text,
                        HASH_COUNT(entry->live), entry->detail);
    }
}
