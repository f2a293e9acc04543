#include "tools/snapctl/process/locks.h"

#include <errno.h>
#include <sys/file.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/shared_memory.h"
#include "tools/snapctl/snapshot/metadata.h"

/* A line reads "lock: 1: POSIX ADVISORY WRITE PID DEVICE:INODE FIRST LAST", and LAST may be EOF. */
static json_t *describe(const struct file_ref *ref, const char *line) {
    char kind[16], access[16], first[24], last[24];
    if (sscanf(line, "lock: %*s %15s ADVISORY %15s %*s %*s %23s %23s", kind, access, first, last) !=
        4)
        return NULL;
    bool is_whole = strcmp(kind, "FLOCK") == 0;
    if (S_ISDIR(ref->status.stx_mode) && !is_whole)
        return NULL; /* as is the library's on its store; none of these can be in another's way */
    uint64_t start = strtoull(first, NULL, 10);
    json_t *json =
        must(json_pack("{so sb sb sI sI}", "path", path_json(ref->target), "whole", is_whole,
                       "exclusive", strcmp(access, "WRITE") == 0, "start", start, "length",
                       strcmp(last, "EOF") == 0 ? 0 : strtoull(last, NULL, 10) + 1 - start));
    owner_describe(ref->process, &ref->status, json);
    return json;
}

void locks_dump(const struct tree *tree, json_t *metadata) {
    json_t *section = json_array();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        if (ref->fd < 0 || ref->deleted || *ref->target != '/')
            continue;
        AUTO_FCLOSE FILE *info =
            process_open(ref->process->pid, short_text("fdinfo/%d", ref->fd).text);
        AUTO_FREE char *line = NULL;
        for (size_t capacity = 0; info && getline(&line, &capacity, info) > 0;)
            json_add(section, describe(ref, line));
    }
    json_put(metadata, "locks", section);
}

int locks_read(const json_t *metadata, struct locks *locks) {
    const json_t *section = json_object_get(metadata, "locks");
    locks->items = allocate(json_array_size(section), sizeof *locks->items);
    while (locks->count < json_array_size(section)) {
        struct lock *lock = &locks->items[locks->count];
        json_t *path;
        lock->owner = json_array_get(section, locks->count++);
        TRY(metadata_unpack(lock->owner, "a lock", "{so sb sb sI sI}", "path", &path, "whole",
                            &lock->whole, "exclusive", &lock->exclusive, "start", &lock->start,
                            "length", &lock->length));
        if (!(lock->path = path_from_json(path)))
            return fail(OUTCOME_DAMAGED, "the snapshot's metadata misnames a lock");
    }
    return 0;
}

void locks_free(struct locks *locks) {
    for (size_t i = 0; i < locks->count; i++)
        free(locks->items[i].path);
    free(locks->items);
    *locks = (struct locks){0};
}

const struct lock *locks_find(const struct locks *locks, const char *path) {
    const struct lock *found = NULL;
    for (const struct lock *lock = locks->items; lock < locks->items + locks->count; lock++)
        if (strcmp(lock->path, path) == 0 && (!found || lock->exclusive))
            found = lock;
    return found;
}

static bool is_taken(const struct lock *lock) {
    AUTO_CLOSE int fd = owner_open(lock->owner, lock->path, O_RDONLY | O_NONBLOCK);
    if (lock->whole)
        return flock(fd, (lock->exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB) < 0 &&
               errno == EWOULDBLOCK;
    struct flock range = {.l_type = lock->exclusive ? F_WRLCK : F_RDLCK,
                          .l_start = (off_t)lock->start,
                          .l_len = (off_t)lock->length};
    return fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

int lock_refuse(const char *path) {
    return fail(OUTCOME_REFUSED,
                "the process had a lock on %s, which is now taken, perhaps by the original or "
                "another copy; end that",
                path);
}

void locks_check(const struct locks *locks, struct causes *causes) {
    for (const struct lock *lock = locks->items; lock < locks->items + locks->count; lock++)
        if (!path_is_under(lock->path, SHARED_MEMORY_FOLDER) && is_taken(lock))
            causes_add(causes, lock_refuse(lock->path));
}
