#include "tools/snapctl/process/databases.h"

#include <errno.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/process/files_set_aside.h"

/* From SQLite's file formats. */
#define MAGIC "SQLite format 3"
#define WRITE_VERSION_AT 18
#define WAL_VERSION 2
#define WAL_INDEX "-shm"
#define WAL_INDEX_IN_USE_AT                                                                        \
    128 /* a connection always locks this byte, and earlier ones to work                           \
         */

static const char *const suffixes[] = {"-wal", "-journal", WAL_INDEX};

enum journal_mode database_journal_mode(const char *path) {
    char header[WRITE_VERSION_AT + 1];
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (pread_all(fd, header, sizeof header, 0) || memcmp(header, MAGIC, sizeof MAGIC) != 0)
        return JOURNAL_NONE;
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

int database_check(const struct file *database, const struct locks *locks, bool is_new_instance) {
    struct stat now;
    bool is_there = stat(database->path, &now) == 0;
    bool was_replaced = !is_there || now.st_ino != database->inode;
    if (!is_there && !database->travels)
        return refuse(database, "which is missing; put it back");
    if (is_there && database_journal_mode(database->path) != (enum journal_mode)database->journal)
        return refuse(database, "which has become something else; put it back");
    if (was_replaced && database->journal == JOURNAL_ROLLBACK &&
        (database->writable || database->found == FOUND_OTHER))
        return refuse(database, "and SQLite will not go on with another file in its place; keep it "
                                "on a lasting volume, or use journal_mode=WAL");
    if (!database_is_in_transaction(database, locks))
        return 0;
    if (is_new_instance)
        return refuse(database, "in a transaction, which only one copy can finish; dump it again "
                                "between two");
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
    bool has_changed = database->found == FOUND_OTHER;
    for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
        struct file *journal = find_journal(files, database, suffixes[i]);
        if (!journal)
            continue;
        if (database->found == FOUND_NOTHING) { /* what is there belongs to some other database */
            if (journal->found != FOUND_NOTHING &&
                set_aside_file(journal->owner, journal->path) < 0)
                return fail_errno(errno, "cannot set aside %s", journal->path);
            journal->found = FOUND_NOTHING;
        } else if (is_busy) {
            has_changed |= journal->found == FOUND_OTHER;
        } else {
            TRY(renew_journal(database, journal, strcmp(suffixes[i], WAL_INDEX) == 0));
        }
    }
    if (is_busy && has_changed)
        TRY(rewind_database(snapshot, files, database));
    if (database->found == FOUND_OTHER)
        database->found = FOUND_SAME;
    return 0;
}
