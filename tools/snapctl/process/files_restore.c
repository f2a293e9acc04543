#include "tools/snapctl/process/files_restore.h"

#include <errno.h>
#include <libgen.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/file_digest.h"
#include "tools/snapctl/process/files_set_aside.h"
#include "tools/snapctl/snapshot/metadata.h"

enum finding {
    FOUND_NOTHING,
    FOUND_OTHER,
    FOUND_SAME,
    FOUND_UNREAD, /* only its contents can tell */
};

static bool is(const json_t *entry, const char *key) {
    return json_is_true(json_object_get(entry, key));
}

static mode_t mode_of(const json_t *entry) {
    return (mode_t)json_number(entry, "mode");
}

static enum finding look_at(const json_t *entry, const char *path) {
    struct statx now;
    mode_t mode = mode_of(entry);
    if (is(entry, "deleted") ||
        statx(AT_FDCWD, path, S_ISLNK(mode) ? AT_SYMLINK_NOFOLLOW : 0, STATX_BASIC_STATS, &now) < 0)
        return FOUND_NOTHING;
    if ((now.stx_mode & S_IFMT) != (mode & S_IFMT))
        return FOUND_OTHER;
    const char *identity = json_string_value(json_object_get(entry, "identity"));
    if (!S_ISREG(mode) || (identity && strcmp(identity, identity_of(&now).text) == 0))
        return FOUND_SAME;
    uint64_t size = json_number(entry, "size");
    if (is(entry, "grows") ? now.stx_size < size : now.stx_size != size)
        return FOUND_OTHER;
    if (json_object_get(entry, "digest"))
        return FOUND_UNREAD;
    bool as_old = now.stx_mtime.tv_sec == (int64_t)(json_number(entry, "modified_ns") / NS_PER_S);
    return as_old || is(entry, "grows") ? FOUND_SAME : FOUND_OTHER;
}

/* By identity and length, since `list` asks about the same files for one dump after another. */
static json_t *known_digests;

static char *name_digest(const json_t *entry, const char *path) {
    struct statx now = {0};
    (void)statx(AT_FDCWD, path, 0, STATX_BASIC_STATS, &now);
    return text_format("%s %s", identity_of(&now).text,
                       number_text(json_number(entry, "size")).text);
}

static void note_digest(json_t *entry, const json_t *digest) {
    bool same = json_equal(digest, json_object_get(entry, "digest"));
    json_put(entry, "found", json_count(same ? FOUND_SAME : FOUND_OTHER));
}

static void note_findings(json_t *section) {
    size_t total = json_array_size(section), count = 0;
    AUTO_FREE struct digest_job *jobs = allocate(total, sizeof *jobs);
    AUTO_FREE json_t **unread = allocate(total, sizeof *unread);
    if (!known_digests)
        known_digests = json_object();
    for (size_t i = 0; i < total; i++) {
        json_t *entry = json_array_get(section, i);
        AUTO_FREE char *path = path_from_json(json_object_get(entry, "path"));
        enum finding finding = path ? look_at(entry, path) : FOUND_NOTHING;
        json_put(entry, "found", json_count(finding));
        if (finding != FOUND_UNREAD)
            continue;
        AUTO_FREE char *name = name_digest(entry, path);
        if (json_object_get(known_digests, name)) {
            note_digest(entry, json_object_get(known_digests, name));
        } else {
            unread[count] = entry;
            jobs[count++] =
                (struct digest_job){.path = TAKE(path), .size = json_number(entry, "size")};
        }
    }
    digests_take(jobs, count);
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *path = (char *)jobs[i].path;
        AUTO_FREE char *name = name_digest(unread[i], path);
        json_put(known_digests, name, json_string(jobs[i].error ? "" : jobs[i].digest));
        note_digest(unread[i], json_object_get(known_digests, name));
    }
}

static bool stands_in_the_way(const json_t *entry) {
    uint64_t found = json_number(entry, "found");
    if (found == FOUND_SAME || (is(entry, "travels") && json_object_get(entry, "key")) ||
        !is(entry, "held"))
        return false;
    return found == FOUND_OTHER || !is(entry, "travels");
}

int files_check(json_t *section) {
    note_findings(section);
    const json_t *first = NULL;
    size_t count = 0;
    for (size_t i = json_array_size(section); i-- > 0;) {
        if (stands_in_the_way(json_array_get(section, i))) {
            first = json_array_get(section, i);
            count++;
        }
    }
    if (!first)
        return 0;
    AUTO_FREE char *path = path_from_json(json_object_get(first, "path"));
    AUTO_FREE char *others =
        text_format(", and %zu other%s not match", count - 1, count == 2 ? " does" : "s do");
    return fail(OUTCOME_REFUSED,
                "the process had %s open, which %s%s; put back what it had, or dump it again with "
                "--include",
                path ? path : "a file",
                json_number(first, "found") == FOUND_NOTHING ? "is missing" : "has changed",
                count > 1 ? others : "");
}

static int fill(struct snapshot *snapshot, const json_t *entry, int fd) {
    struct blob content;
    TRY(blob_from_json(json_object_get(entry, "content"), &content));
    TRY(blob_write_out(snapshot, &content, fd));
    uint64_t time_ns = json_number(entry, "modified_ns");
    struct timespec time = {(time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S)};
    (void)futimens(fd, (struct timespec[]){time, time});
    (void)fchmod(fd, mode_of(entry) & ACCESSPERMS);
    return 0;
}

/* It appears whole or not at all. */
static int make_file(struct snapshot *snapshot, const json_t *entry, const char *path) {
    AUTO_FREE char *copy = must(strdup(path));
    AUTO_FREE char *draft = text_format("%s/.gpusnap-XXXXXX", dirname(copy));
    AUTO_CLOSE int fd = mkostemp(draft, O_CLOEXEC);
    if (fd < 0)
        return fail_errno(errno, "cannot put back %s", path);
    int result = fill(snapshot, entry, fd);
    if (result == 0 && renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) < 0 &&
        link(draft, path) < 0) /* NFS has no such rename */
        result = fail_errno(errno, "cannot put back %s", path);
    (void)unlink(draft);
    return result;
}

static int make(struct snapshot *snapshot, const json_t *entry, const char *path) {
    make_parents(path);
    if (S_ISREG(mode_of(entry)))
        return make_file(snapshot, entry, path);
    AUTO_FREE char *target = path_from_json(json_object_get(entry, "link"));
    if ((target ? symlink(target, path) : mkdir(path, mode_of(entry) & ACCESSPERMS)) < 0 &&
        errno != EEXIST)
        return fail_errno(errno, "cannot put back %s", path);
    return 0;
}

static int open_private(struct snapshot *snapshot, const json_t *entry, const char *path,
                        int *ret_fd) {
    if (is(entry, "writable") && !is(entry, "deleted") && !text_starts_with(path, "/dev/shm/"))
        print_warning(
            "%s is in use or out of reach, so the copy gets a private one, which ends with it",
            path);
    char name[128];
    COPY_TEXT(name, strrchr(path, '/') ? strrchr(path, '/') + 1 : "");
    *ret_fd = memfd_create(name, MFD_CLOEXEC);
    return *ret_fd < 0 ? fail_errno(errno, "cannot make a stand-in for %s", path)
                       : fill(snapshot, entry, *ret_fd);
}

static bool is_in_use(const json_t *entry, const char *path) {
    AUTO_CLOSE int fd = owner_open(entry, path, O_RDONLY | O_NONBLOCK);
    return file_is_being_written(fd);
}

/* Sets *found to what the copy can use at the path. */
static int put_back(struct snapshot *snapshot, const json_t *entry, const char *path,
                    enum finding *found) {
    bool has_key = json_object_get(entry, "key");
    if (is(entry, "deleted"))
        return 0;
    if (has_key && is(entry, "writable") && *found != FOUND_NOTHING && is_in_use(entry, path))
        *found = FOUND_OTHER; /* two processes must not take one file for their own */
    else if (has_key && is(entry, "writable") && *found == FOUND_OTHER &&
             aside_move(entry, path) == 0)
        *found = FOUND_NOTHING;
    if (!has_key && *found == FOUND_OTHER)
        print_warning("%s has changed since the dump, and is left as it is", path);
    if (*found != FOUND_NOTHING)
        return 0;
    AS_OWNER_OF(entry);
    int result = make(snapshot, entry, path);
    if (result == 0)
        *found = FOUND_SAME;
    return has_key && result != -OUTCOME_DAMAGED ? 0 : result;
}

static int place(struct snapshot *snapshot, const json_t *entry, struct session *session) {
    AUTO_FREE char *path = path_from_json(json_object_get(entry, "path"));
    if (!path)
        return fail(OUTCOME_DAMAGED, "the snapshot's dossier misnames a file");
    const char *key = json_string_value(json_object_get(entry, "key"));
    enum finding found = (enum finding)json_number(entry, "found");
    if (is(entry, "travels"))
        TRY(put_back(snapshot, entry, path, &found));
    if (!key)
        return 0;
    int flags = (is(entry, "writable") ? O_RDWR : O_RDONLY) | O_NONBLOCK;
    AUTO_CLOSE int fd = found == FOUND_SAME ? owner_open(entry, path, flags) : -1;
    if (fd < 0 && !is(entry, "travels"))
        return fail(OUTCOME_REFUSED, "the process's user cannot open %s: %s", path,
                    strerror(errno));
    if (fd < 0)
        TRY(open_private(snapshot, entry, path, &fd));
    return session_inherit(session, key, fd);
}

int files_place(struct snapshot *snapshot, const json_t *section, struct session *session) {
    for (size_t i = 0; i < json_array_size(section); i++)
        TRY(place(snapshot, json_array_get(section, i), session));
    return 0;
}
