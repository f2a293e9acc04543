#include "tools/snapctl/process/databases.h"

#include <endian.h>
#include <errno.h>
#include <unistd.h>

#include "common/protocol/identity_swap.h"
#include "common/protocol/thread_signal.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/process/files_set_aside.h"
#include "tools/snapctl/process/reseed.h"

/* From SQLite's file formats. */
#define MAGIC "SQLite format 3"
#define WRITE_VERSION_AT 18
#define WAL_VERSION 2
#define COMMITS_AT 24
#define WAL_INDEX "-shm"
/* A connection always locks this byte, and earlier ones to work. */
#define WAL_INDEX_IN_USE_AT 128

static const char *const suffixes[] = {"-wal", "-journal", WAL_INDEX};

enum journal_mode database_read_header(const char *path, uint64_t *ret_commits) {
    unsigned char header[COMMITS_AT + sizeof(uint32_t)];
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (pread_all(fd, header, sizeof header, 0) || memcmp(header, MAGIC, sizeof MAGIC) != 0)
        return JOURNAL_NONE;
    uint32_t commits;
    memcpy(&commits, header + COMMITS_AT, sizeof commits);
    *ret_commits = be32toh(commits);
    return header[WRITE_VERSION_AT] == WAL_VERSION ? JOURNAL_WAL : JOURNAL_ROLLBACK;
}

static bool is_named(const char *path, const struct file *database, const char *suffix) {
    return text_starts_with(path, database->path) &&
           strcmp(path + strlen(database->path), suffix) == 0;
}

bool database_is_in_transaction(const struct file *database, const struct locks *locks) {
    for (const struct lock *lock = locks->items; lock < locks->items + locks->count; lock++)
        if (is_named(lock->path, database, "")
                ? lock->exclusive || database->journal == JOURNAL_ROLLBACK
                : is_named(lock->path, database, WAL_INDEX) && lock->start < WAL_INDEX_IN_USE_AT)
            return true;
    return false;
}

static bool is_sqlite(const struct file_ref *ref) {
    return ref->fd == HELD_AS_MAPPING && strstr(ref->target, "/libsqlite3");
}

bool database_can_move(const struct tree *tree, const struct file *database) {
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->status.stx_ino == database->inode && strcmp(ref->target, database->path) == 0 &&
            !(tree_find(tree, ref->process, is_sqlite) &&
              thread_signal_is_caught(ref->process->pid)))
            return false;
    return true;
}

static struct file *find_journal(const struct files *files, const struct file *database,
                                 const char *suffix) {
    for (struct file *file = files->items; file < files_end(files); file++)
        if (!file->deleted && is_named(file->path, database, suffix))
            return file;
    return NULL;
}

void databases_find_journals(const struct files *files) {
    for (struct file *database = files->items; database < files_end(files); database++) {
        database->of_database |= database->journal != JOURNAL_NONE;
        for (size_t i = 0; database->journal && i < COUNT_OF(suffixes); i++) {
            struct file *journal = find_journal(files, database, suffixes[i]);
            if (journal)
                journal->of_database = true;
        }
    }
}

static int refuse(const struct file *database, const char *why) {
    return fail(OUTCOME_REFUSED, "the process had the SQLite database %s open, %s", database->path,
                why);
}

/* Without WAL, a connection keeps the pages that it has read unless the count of commits has
 * changed, and an immutable one keeps them even then. */
static bool is_another(const struct file *database, bool was_replaced) {
    uint64_t commits = 0;
    if (database_read_header(database->path, &commits) != (enum journal_mode)database->journal)
        return true;
    AUTO_FREE char *journal = text_format("%s-journal", database->path);
    return was_replaced && database->found == FOUND_OTHER &&
           database->journal == JOURNAL_ROLLBACK &&
           (!database->writable || (commits == database->commits && access(journal, F_OK) < 0));
}

/* A transaction can go on only from the files as they were. */
static bool must_rewind(const struct files *files, const struct file *database) {
    bool has_changed = database->found == FOUND_OTHER;
    for (size_t i = 0; database->found != FOUND_NOTHING && i < COUNT_OF(suffixes); i++) {
        const struct file *journal = find_journal(files, database, suffixes[i]);
        has_changed |= journal && journal->found == FOUND_OTHER;
    }
    return has_changed && database_is_in_transaction(database, &files->locks);
}

int database_check(const struct files *files, const struct file *database, bool is_new_instance) {
    struct stat now;
    bool is_there = stat(database->path, &now) == 0;
    bool has_moved = !is_there || now.st_ino != database->inode || now.st_dev != database->device;
    if (!is_there && !database->travels)
        return refuse(database, "which is missing; put it back");
    if (is_there && is_another(database, now.st_ino != database->inode))
        return refuse(database, "which has become something else; put it back");
    if (has_moved && database->fixed && (database->writable || database->found == FOUND_OTHER))
        return refuse(database, "and an SQLite that is built into a program will not go on with "
                                "another file in its place; keep it on a lasting volume, or have "
                                "the program close it before the dump");
    if (!must_rewind(files, database))
        return 0;
    if (is_new_instance)
        return refuse(database,
                      "in a transaction, and it has been written since; dump it again between two");
    if (path_is_being_written(database->owner, database->path))
        return refuse(database, "in a transaction, and now another process has it open; end that");
    return 0;
}

/* The journals go along under the new name, since committed rows may be in them. */
static int rewind_database(struct snapshot *snapshot, const struct files *files,
                           struct file *database) {
    AUTO_FREE char *later = NULL;
    if (set_aside_tail(database->owner, database->path, 0, &later) < 0 || !later)
        return fail_errno(errno, "cannot set aside %s", database->path);
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        AUTO_FREE char *from = text_format("%s%s", database->path, suffixes[i]);
        AUTO_FREE char *to = text_format("%s%s", later, suffixes[i]);
        AS_OWNER_OF(database->owner);
        if (rename(from, to) < 0 && errno != ENOENT)
            return fail_errno(errno, "cannot set aside %s", from);
        struct file *journal = find_journal(files, database, suffixes[i]);
        if (journal)
            journal->found = FOUND_NOTHING;
    }
    AUTO_CLOSE int fd = owner_open(database->owner, database->path, O_WRONLY);
    return file_fill(snapshot, database, fd);
}

/* A journal that is gone was written into the database first, if that has changed. An index that no
 * one uses may be stale, and SQLite builds a zeroed one again. */
static int renew_journal(const struct file *database, struct file *journal, bool is_index) {
    if (!is_index && journal->found == FOUND_NOTHING && database->found == FOUND_SAME)
        return 0;
    bool zeroes = is_index && !path_is_being_written(journal->owner, journal->path);
    AUTO_CLOSE int fd = open_or_make(journal->owner, journal->path, O_RDWR);
    if (fd < 0 || (zeroes && ftruncate(fd, 0) < 0) ||
        (is_index && lseek(fd, 0, SEEK_END) < (off_t)journal->size &&
         ftruncate(fd, (off_t)journal->size) < 0))
        return fail_errno(errno, "cannot prepare %s", journal->path);
    journal->found = FOUND_SAME;
    return 0;
}

int database_restore(struct snapshot *snapshot, const struct files *files, struct file *database) {
    bool is_busy = database_is_in_transaction(database, &files->locks);
    if (must_rewind(files, database))
        TRY(rewind_database(snapshot, files, database));
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        struct file *journal = find_journal(files, database, suffixes[i]);
        if (!journal)
            continue;
        if (database->found == FOUND_NOTHING) { /* what is there belongs to some other database */
            if (journal->found != FOUND_NOTHING &&
                set_aside_file(journal->owner, journal->path) < 0)
                return fail_errno(errno, "cannot set aside %s", journal->path);
            journal->found = FOUND_NOTHING;
        } else if (!is_busy) {
            TRY(renew_journal(database, journal, strcmp(suffixes[i], WAL_INDEX) == 0));
        }
    }
    if (database->found == FOUND_OTHER)
        database->found = FOUND_SAME;
    return 0;
}

void databases_find_moves(struct files *files) {
    for (struct file *file = files->items; file < files_end(files); file++) {
        struct stat now = {0};
        if (file->journal)
            (void)stat(file->path, &now);
        file->new_device = now.st_dev;
        file->new_inode = now.st_ino;
    }
}

int databases_announce_moves(const struct files *files, pid_t root) {
    AUTO_FREE struct identity_swap *swaps = allocate(files->count, sizeof *swaps);
    unsigned serial = (unsigned)realtime_ns();
    size_t count = 0;
    for (const struct file *file = files->items; file < files_end(files); file++) {
        if (!file->new_inode)
            continue;
        uint64_t device = file->device, inode = file->inode;
        for (size_t i = 0; i < count; i++) /* one may now have the numbers that another had */
            identity_swap_apply(&swaps[i], &device, &inode);
        if (device == file->new_device && inode == file->new_inode)
            continue;
        union identity_swap_signal signal = {
            {.si_signo = THREAD_SIGNAL, .si_errno = (int)serial++, .si_code = IDENTITY_SWAP_CODE}};
        signal.swap = swaps[count++] = (struct identity_swap){
            {inode, file->new_inode}, {(uint32_t)device, (uint32_t)file->new_device}};
        TRY(copy_signal_threads(root, &signal.info));
    }
    return 0;
}
