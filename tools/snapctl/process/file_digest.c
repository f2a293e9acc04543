#include "tools/snapctl/process/file_digest.h"

#include <errno.h>
#include <inttypes.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"

#define BLOCK_SIZE (256 * KIB) /* a digest is the hash of the hashes of these */
#define SHARE 64               /* blocks that one thread reads in a row */

struct identity file_identity(const struct statx *status) {
    struct identity identity;
    (void)snprintf(identity.text, sizeof identity.text, "%x:%x:%llx:%llx:%llx.%x:%llx.%x",
                   status->stx_dev_major, status->stx_dev_minor, status->stx_ino, status->stx_size,
                   status->stx_mtime.tv_sec, status->stx_mtime.tv_nsec, status->stx_ctime.tv_sec,
                   status->stx_ctime.tv_nsec);
    return identity;
}

struct share {
    const struct digest_job *job;
    uint64_t offset;
    struct hash *hashes;
    int error;
};

static int hash_share(const struct share *share, char *buffer) {
    AUTO_CLOSE int fd = open(share->job->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return errno;
    if (caller_must_not_read(fd))
        return EACCES;
    uint64_t at = share->offset, size = share->job->size;
    for (size_t i = 0; i < SHARE && at < size; i++, at += BLOCK_SIZE) {
        int error = pread_all(fd, buffer, MIN(BLOCK_SIZE, size - at), at);
        if (error)
            return error;
        share->hashes[i] = hash_of(buffer, MIN(BLOCK_SIZE, size - at));
    }
    return 0;
}

static int hash_nth_share(void *shares, size_t index) {
    struct share *share = (struct share *)shares + index;
    AUTO_FREE char *buffer = must(malloc(BLOCK_SIZE));
    share->error = hash_share(share, buffer);
    return 0;
}

static void hash_files(struct digest_job *jobs, size_t count) {
    ONLY_READING;
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        if (__builtin_add_overflow(total, howmany(jobs[i].size, BLOCK_SIZE), &total))
            must(NULL); /* a sparse file can be of any size */
    AUTO_FREE struct hash *hashes = allocate(total + 1, sizeof *hashes);
    AUTO_FREE struct share *items = allocate(count + total / SHARE + 1, sizeof *items);
    size_t share_count = 0;
    struct hash *first = hashes;
    for (size_t i = 0; i < count; first += howmany(jobs[i].size, BLOCK_SIZE), i++)
        for (uint64_t at = 0; at < jobs[i].size; at += SHARE * BLOCK_SIZE)
            items[share_count++] = (struct share){&jobs[i], at, first + at / BLOCK_SIZE, 0};
    if (run_each(share_count, worker_count(share_count), hash_nth_share, items) < 0)
        must(NULL);

    for (size_t i = 0; i < share_count; i++)
        if (items[i].error)
            jobs[items[i].job - jobs].error = items[i].error;
    first = hashes;
    for (size_t i = 0; i < count; first += howmany(jobs[i].size, BLOCK_SIZE), i++) {
        struct hash hash = hash_of(first, howmany(jobs[i].size, BLOCK_SIZE) * sizeof *first);
        if (jobs[i].path && !jobs[i].error)
            (void)snprintf(jobs[i].digest, DIGEST_SIZE, "%016" PRIx64 "%016" PRIx64, hash.high,
                           hash.low);
    }
}

static json_t *remembered;

void file_digest_remember(const char *identity, uint64_t size, const char *digest) {
    AUTO_FREE char *name = text_format("%s %" PRIu64, identity, size);
    if (!remembered)
        remembered = json_object();
    json_put(remembered, name, json_string(digest));
}

static struct identity identity_at(const char *path) {
    struct statx now = {0};
    (void)statx(AT_FDCWD, path, 0, STATX_BASIC_STATS, &now);
    return file_identity(&now);
}

void file_digests_take(struct digest_job *jobs, size_t count) {
    AUTO_FREE struct identity *before = allocate(count, sizeof *before);
    for (size_t i = 0; i < count; i++) {
        if (!jobs[i].path || jobs[i].shared)
            continue;
        before[i] = identity_at(jobs[i].path);
        AUTO_FREE char *name = text_format("%s %" PRIu64, before[i].text, jobs[i].size);
        const char *digest = json_string_value(json_object_get(remembered, name));
        if (digest) {
            (void)snprintf(jobs[i].digest, DIGEST_SIZE, "%s", digest);
            jobs[i] = (struct digest_job){0};
        }
    }
    hash_files(jobs, count);
    for (size_t i = 0; i < count; i++)
        if (jobs[i].path && !jobs[i].error &&
            strcmp(before[i].text, identity_at(jobs[i].path).text) == 0)
            file_digest_remember(before[i].text, jobs[i].size, jobs[i].digest);
}
