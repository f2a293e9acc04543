#include "shim/objects/obstacles.h"

#include <stdarg.h>
#include <stdio.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "common/base/util.h"

static const struct description {
    const char *text;
    bool spoils_snapshot;
    bool ends_with_context;
} descriptions[OBSTACLE_KINDS] = {
    [OBSTACLE_MANAGED] = {"managed memory", true, true},
    [OBSTACLE_POOL_BLOCK] = {"memory from a stream-ordered pool", true, false},
    [OBSTACLE_VMM_HANDLE] = {"the program's own VMM memory", true, false},
    [OBSTACLE_VMM_MAPPING] = {"the program's own VMM mappings", true, false},
    [OBSTACLE_ARRAY] = {"CUDA arrays", true, true},
    [OBSTACLE_IMPORTED] = {"memory imported from another process or API", true, true},
    [OBSTACLE_OUTSIDE_ARENA] = {"memory outside the arena, which GPUSNAP_ARENA moves", true, true},
    [OBSTACLE_UNSAVED_CALL] = {"a call that may bring memory that cannot be saved", true, false},
    [OBSTACLE_UNSEEN_OBJECT] = {"an object that is not in the log", true, false},
    [OBSTACLE_POOL] = {"a stream-ordered memory pool", false, false},
    [OBSTACLE_GRAPH] = {"CUDA graphs", false, false},
    [OBSTACLE_GRAPH_EXEC] = {"instantiated CUDA graphs", false, true},
    [OBSTACLE_TEXTURE] = {"texture objects", false, true},
    [OBSTACLE_SURFACE] = {"surface objects", false, true},
    [OBSTACLE_LINKER] = {"an open linker", false, true},
    [OBSTACLE_UNLOGGED_CALL] = {"a call whose effect is not logged", false, false},
    [OBSTACLE_NEWER_CALL] = {"a call that is newer than this gpusnap", false, false},
    [OBSTACLE_UNWRAPPED] = {"driver functions that cannot be intercepted", false, false},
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

void reasons_add(struct reasons *reasons, bool spoils_snapshot, const char *format, ...) {
    char line[sizeof reasons->text / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    reasons->spoil_snapshot |= spoils_snapshot;
    size_t used = strlen(reasons->text);
    if (!strstr(reasons->text, line))
        (void)snprintf(reasons->text + used, sizeof reasons->text - used, "%s%s", used ? "\n" : "",
                       line);
}

int reasons_refuse(const struct reasons *reasons, const char *what) {
    failure_set("cannot %s: ", what);
    for (const char *line = reasons->text; *line;) {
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
            reasons_add(reasons, description->spoils_snapshot, "%s (%s)", description->text,
                        entry->detail);
        else if (entry->live)
            reasons_add(reasons, description->spoils_snapshot, "%s (%u live, from %s)",
                        description->text, HASH_COUNT(entry->live), entry->detail);
    }
}
