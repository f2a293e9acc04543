#include "shim/objects/code/file_backing.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

#include "common/base/failure.h"
#include "common/base/util.h"

#define PAGE_PRESENT_OR_SWAPPED (3ULL << 62)
#define PAGE_OF_FILE (1ULL << 61)

struct backing_file {
    int fd;
    struct stat identity;
    bool was_sound; /* when the process was dumped */
    unsigned users;
    struct backing_file *next;
    char path[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct backing_file *files;

static bool same_contents(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_mtim.tv_sec == b->st_mtim.tv_sec && a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

static struct backing_file *share(const char *path, uint64_t inode) {
    struct stat identity;
    if (stat(path, &identity) < 0 || !S_ISREG(identity.st_mode) || identity.st_ino != inode)
        return NULL;

    LOCK_SCOPE(&lock);
    struct backing_file *file = files;
    while (file && !(same_contents(&file->identity, &identity) && backing_file_fd(file) >= 0))
        file = file->next;
    if (!file) {
        file = calloc(1, sizeof *file + strlen(path) + 1);
        if (!file || (file->fd = open(path, O_RDONLY | O_CLOEXEC)) < 0) {
            free(file);
            return NULL;
        }
        file->identity = identity;
        memcpy(file->path, path, strlen(path));
        LL_PREPEND(files, file);
    }
    file->users++;
    return file;
}

/* A private mapping that was written before it became read-only no longer matches its file. */
static bool is_unmodified(uintptr_t start, size_t size) {
    AUTO_CLOSE int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uint64_t pages[512];
    size_t end = howmany(start + size, PAGE_BYTES);
    for (size_t page = start / PAGE_BYTES; page < end; page += COUNT_OF(pages)) {
        size_t count = MIN(COUNT_OF(pages), end - page);
        if (pread_all(pagemap, pages, count * sizeof *pages, page * sizeof *pages) != 0)
            return false;
        for (size_t i = 0; i < count; i++)
            if ((pages[i] & PAGE_PRESENT_OR_SWAPPED) && !(pages[i] & PAGE_OF_FILE))
                return false;
    }
    return true;
}

struct backing_file *backing_file_find(const void *bytes, size_t size, uint64_t *ret_offset) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return NULL;
    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    uintptr_t wanted = (uintptr_t)bytes, start = 0, end = 0;
    char *rest = NULL;
    while (end <= wanted && getline(&line, &capacity, maps) > 0) {
        start = strtoull(line, &rest, 16);
        end = strtoull(rest + 1, &rest, 16);
    }
    (void)fclose(maps);
    if (wanted < start || wanted + size > end || !rest || strncmp(rest, " r-", 3) != 0)
        return NULL;

    /* What is left is " r--p OFFSET MAJOR:MINOR INODE   PATH". */
    uint64_t offset = strtoull(rest + strlen(" r--p"), &rest, 16);
    uint64_t inode = strtoull(strchrnul(rest + 1, ' '), &rest, 10);
    char *path = rest + strspn(rest, " ");
    path[strcspn(path, "\n")] = 0;
    if (path[0] != '/' || !is_unmodified(wanted, size))
        return NULL;
    *ret_offset = offset + (wanted - start);
    return share(path, inode);
}

void backing_file_release(struct backing_file *file) {
    LOCK_SCOPE(&lock);
    if (!file || --file->users > 0)
        return;
    /* The program may have closed our descriptor, and opened one of its own with that number. */
    struct stat now;
    if (fstat(file->fd, &now) == 0 && now.st_dev == file->identity.st_dev &&
        now.st_ino == file->identity.st_ino)
        (void)close(file->fd);
    LL_DELETE(files, file);
    free(file);
}

int backing_file_fd(const struct backing_file *file) {
    struct stat now;
    if (fstat(file->fd, &now) < 0 || !same_contents(&now, &file->identity))
        return fail(OUTCOME_REFUSED,
                    "%s has changed, or was closed, since a module was loaded from it", file->path);
    return file->fd;
}

void backing_files_before_dump(void) {
    LOCK_SCOPE(&lock);
    for (struct backing_file *file = files; file; file = file->next)
        file->was_sound = backing_file_fd(file) >= 0;
}

void backing_files_in_copy(void) {
    LOCK_SCOPE(&lock);
    for (struct backing_file *file = files; file; file = file->next)
        if (file->was_sound)
            (void)fstat(file->fd, &file->identity);
}
