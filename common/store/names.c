#include "common/store/names.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/store/manifest.h"

#define NAME_MAGIC "GSNPNAM1"
#define LOCK_NAME "lock"
#define PART_NAME "new" PART_SUFFIX
#define LOCK_WAIT_NS (10 * NS_PER_S)
#define MTIME_STEP_NS (2 * NS_PER_S) /* by which a file system may round a time down */

/* The text itself might be too long for a file's name, or a path. */
static uint64_t number_of(const char *text) {
    return hash_of(text, strlen(text)).low;
}

static struct hash checksum_of(const struct name_file *file) {
    return hash_of(file, offsetof(struct name_file, checksum));
}

struct name_file name_encode(const struct name *name) {
    struct name_file file = {.id = strtoull(name->id, NULL, 16),
                             .previous = strtoull(name->previous, NULL, 16),
                             .set_ns = name->set_ns};
    memcpy(file.magic, NAME_MAGIC, sizeof file.magic);
    COPY_TEXT(file.text, name->text);
    file.checksum = checksum_of(&file);
    return file;
}

static bool is_absent(int result) {
    return result == -ENOENT || result == -ENOTDIR;
}

/* Opened for each use, since the folder appears only with the first name. */
static int open_names(const struct store *store) {
    return store->root < 0 ? -ENOENT : file_open(store->root, NAMES_FOLDER, O_RDONLY | O_DIRECTORY);
}

/* `folder` may be a negative errno. Leaves the name alone if it has no file. */
static int read_file(const struct store *store, int folder, struct name *name) {
    struct file_name path = file_name(name->number, NAME_SUFFIX);
    AUTO_FILE int fd = folder < 0 ? folder : file_open(folder, path.text, O_RDONLY);
    if (is_absent(fd))
        return 0;
    struct name_file file = {0};
    int error = fd < 0 ? -fd : pread_all(fd, &file, sizeof file, 0);
    if (error && error != ENODATA)
        return fail_errno(error, "cannot read the name '%s' in %s", name->text, store->path);
    if (error || memcmp(file.magic, NAME_MAGIC, sizeof file.magic) != 0 ||
        !hash_equal(file.checksum, checksum_of(&file)) || file.text[sizeof file.text - 1] ||
        number_of(file.text) != name->number)
        return fail(OUTCOME_DAMAGED,
                    "the name '%s' in %s is damaged; `snapctl tag` sets it again, or removes it",
                    name->text, store->path);
    COPY_TEXT(name->text, file.text);
    memcpy(name->id, file_name(file.id, "").text, SNAPSHOT_ID_SIZE);
    if (file.previous)
        memcpy(name->previous, file_name(file.previous, "").text, SNAPSHOT_ID_SIZE);
    name->set_ns = file.set_ns;
    return 0;
}

int name_read(const struct store *store, const char *text, struct name *ret_name) {
    *ret_name = (struct name){.number = number_of(text)};
    if (!*text || strlen(text) >= sizeof ret_name->text)
        return 0;
    COPY_TEXT(ret_name->text, text);
    AUTO_FILE int folder = open_names(store);
    return read_file(store, folder, ret_name);
}

/* A copy that sleeps leaves a snapshot under its dump's tag, which must not undo a rollback. */
bool name_covers(const struct name *name, const struct snapshot_info *info) {
    bool has_tag = *name->text && strcmp(info->tag, name->text) == 0;
    if (!*name->id)
        return has_tag;
    return strcmp(info->id, name->id) == 0 ||
           (has_tag && info->created_ns > name->set_ns && !info->for_suspend);
}

const struct snapshot_info *name_choose(const struct name *name, const struct snapshot_info *infos,
                                        size_t count) {
    const struct snapshot_info *chosen = NULL;
    for (size_t i = 0; i < count; i++)
        if (name_covers(name, &infos[i]) && !infos[i].for_suspend &&
            (!chosen || infos[i].kind == SNAPSHOT_PROCESS || chosen->kind != SNAPSHOT_PROCESS))
            chosen = &infos[i];
    return chosen;
}

int name_fail_lost(const struct store *store, const struct name *name) {
    bool is_listed = manifest_is_listed(store, name->id);
    return fail(is_listed ? OUTCOME_DAMAGED : OUTCOME_MISSING,
                "'%s' names snapshot %s, which %s %s; `snapctl tag` moves the name, or removes it",
                name->text, name->id, is_listed ? "cannot be read in" : "is no longer in",
                store->path);
}

/* A change holds it until it is on disk. A listing shares it, as it could miss a file that is being
 * replaced. Returns 0 or a negative errno. */
static int lock_names(int folder, int flags, int *ret_fd) {
    *ret_fd = folder < 0 ? folder : file_open(folder, LOCK_NAME, flags);
    TRY(*ret_fd);
    return file_lock(*ret_fd, flags == O_RDONLY ? LOCK_SH : LOCK_EX, monotonic_ns() + LOCK_WAIT_NS);
}

static int fail_to_change(const struct store *store, const char *text, int error) {
    if (error == -EWOULDBLOCK)
        return fail(OUTCOME_RETRY, "timed out waiting for another user of the names of %s",
                    store->path);
    return fail_errno(-error, "cannot change the name '%s' in %s", text, store->path);
}

/* Returns 0 or a negative errno. */
static int replace_file(const struct store *store, int folder, const struct name *name) {
    TRY(file_sync(store->snapshots)); /* its snapshot may have been listed only just now */
    TRY(file_sync(store->root));
    AUTO_FILE int fd = file_open(folder, PART_NAME, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW);
    TRY(fd);
    struct name_file file = name_encode(name);
    TRY(file_write(fd, &file, sizeof file, 0));
    TRY(file_sync(fd));
    TRY(file_close(&fd));
    if (renameat(folder, PART_NAME, folder, file_name(name->number, NAME_SUFFIX).text) < 0)
        return -errno;
    return file_sync(folder);
}

static int check_lasting(int pin, const char *id) {
    AUTO_MANIFEST struct manifest manifest = {0};
    TRY(manifest_read(pin, id, &manifest));
    if (manifest.info.for_dump)
        return fail(OUTCOME_REFUSED, "snapshot %s is only a part of a dump", id);
    if (manifest.info.for_suspend)
        return fail(OUTCOME_REFUSED,
                    "snapshot %s is a suspend's, which does not last; name one that `snapctl "
                    "snapshot` or `dump` has made",
                    id);
    return 0;
}

int name_set(struct store *store, struct name *name) {
    /* Whoever forgets it looks at the names under the same lock, so one of us sees the other. */
    AUTO_LOCKED_FILE int pin = -1;
    TRY(manifest_lock(store, name->id, LOCK_SH, &pin));
    TRY(check_lasting(pin, name->id));
    AUTO_FILE int folder = -1;
    TRY(store_open_subfolder(store, "/" NAMES_FOLDER, &folder));
    AUTO_LOCKED_FILE int lock = -1;
    int error = lock_names(folder, O_RDWR | O_CREAT, &lock);
    if (error)
        return fail_to_change(store, name->text, error);

    struct name old;
    int result = name_read(store, name->text, &old);
    if (result != -OUTCOME_DAMAGED)
        TRY(result);
    if (name->set_ns && name->set_ns <= old.set_ns)
        return 0;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_list(store, NULL, NULL, &infos, &count));
    const struct snapshot_info *meant = name_choose(&old, infos, count);
    const char *before = meant ? meant->id : old.id; /* one that cannot be read may yet be whole */
    bool has_moved = strcmp(before, name->id) != 0 && manifest_is_listed(store, before);
    COPY_TEXT(name->previous, has_moved ? before : old.previous);
    name->number = old.number;
    if (!name->set_ns) {
        uint64_t now_ns = realtime_ns(), newest_ns = count ? infos[count - 1].created_ns : 0;
        name->set_ns = MAX(now_ns, MAX(newest_ns, old.set_ns) + 1);
    }
    error = replace_file(store, folder, name);
    return error ? fail_to_change(store, name->text, error) : 0;
}

int name_remove(const struct store *store, const char *text) {
    AUTO_FILE int folder = open_names(store);
    AUTO_LOCKED_FILE int lock = -1;
    int error = lock_names(folder, O_RDWR, &lock);
    if (folder >= 0 && (!error || error == -ENOENT))
        error = unlinkat(folder, file_name(number_of(text), NAME_SUFFIX).text, 0) < 0
                    ? -errno
                    : file_sync(folder);
    if (is_absent(error))
        return fail(OUTCOME_MISSING,
                    "`snapctl tag` has set no name '%s' in %s; a tag that came with --tag stays "
                    "with its snapshots",
                    text, store->path);
    return error ? fail_to_change(store, text, error) : 0;
}

struct reading {
    const struct store *store;
    int folder;
    struct names *names;
};

static int read_one(void *context, const char *file) {
    const struct reading *reading = context;
    struct names *names = reading->names;
    struct name name = {0};
    if (!file_name_parse(file, NAME_SUFFIX, &name.number))
        return 0;
    int result = read_file(reading->store, reading->folder, &name);
    struct stat status;
    if (result < 0 && result != -OUTCOME_RETRY)
        name.set_ns = fstatat(reading->folder, file, &status, 0) < 0
                          ? UINT64_MAX
                          : (uint64_t)status.st_mtime * NS_PER_S + MTIME_STEP_NS;
    else if (result < 0 || !*name.id)
        return result;
    TRY(array_reserve(&names->items, &names->capacity, names->count + 1, sizeof name));
    names->items[names->count++] = name;
    return 0;
}

static int compare_texts(const void *left, const void *right) {
    return strcmp(((const struct name *)left)->text, ((const struct name *)right)->text);
}

int names_read(const struct store *store, struct names *names) {
    AUTO_FILE int folder = open_names(store);
    if (folder < 0)
        return is_absent(folder) ? 0
                                 : fail_errno(-folder, "cannot read the names of %s", store->path);
    AUTO_LOCKED_FILE int lock = -1;
    (void)lock_names(folder, O_RDONLY, &lock); /* a remote has none */
    TRY(folder_each(folder, read_one, &(struct reading){store, folder, names}));
    if (names->count)
        qsort(names->items, names->count, sizeof *names->items, compare_texts);
    return 0;
}

void names_free(struct names *names) {
    free(names->items);
}

enum naming naming_of(const struct names *names, const struct snapshot_info *info) {
    enum naming naming = NAMING_NONE;
    for (size_t i = 0; i < names->count; i++) {
        const struct name *name = &names->items[i];
        if (strcmp(name->id, info->id) == 0)
            return NAMING_CURRENT;
        if (*name->id ? strcmp(name->previous, info->id) == 0
                      : info->created_ns <= name->set_ns && !info->for_suspend && !info->for_dump)
            naming = NAMING_FORMER;
    }
    return naming;
}
