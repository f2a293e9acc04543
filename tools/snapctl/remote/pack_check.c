#include "tools/snapctl/remote/pack_check.h"

#include <errno.h>
#include <fcntl.h>
#include <md5.h>
#include <stdatomic.h>

#include "common/store/files.h"
#include "common/store/import.h"
#include "tools/snapctl/base/progress.h"

uint64_t pack_id_of(size_t number, const void *bytes, size_t size) {
    char digest[MD5_DIGEST_STRING_LENGTH];
    MD5Data(bytes, size, digest);
    digest[PACK_MD5_DIGITS] = '\0';
    return MIN(number, UINT16_MAX) << 4 * PACK_MD5_DIGITS | strtoull(digest, NULL, 16);
}

struct load *loads_of(const struct row *rows, size_t row_count, size_t *ret_count) {
    struct load *loads = allocate(row_count, sizeof *loads);
    size_t count = 0;
    for (size_t i = 0; i < row_count; i++) {
        if (i == 0 || rows[i].pack != rows[i - 1].pack)
            loads[count++].rows = &rows[i];
        loads[count - 1].count++;
    }
    *ret_count = count;
    return loads;
}

int load_outcome(const struct remote *remote, struct remote_name name, int error) {
    if (error == ENOENT || error == ENODATA)
        return fail(OUTCOME_DAMAGED, "%s in %s %s", name.text, remote->address.name,
                    error == ENOENT ? "did not arrive" : "is damaged; push the snapshot again");
    return error ? fail_errno(error, "cannot read %s of %s", name.text, remote->address.name) : 0;
}

int load_read(const struct remote *remote, int folder, const struct load *load,
              struct pack_writer *packs) {
    struct remote_name name = remote_name(REMOTE_PACK, load->rows->pack);
    AUTO_CLOSE int fd = openat(folder, name.text, O_RDONLY | O_CLOEXEC);
    int error = fd < 0 ? errno : 0;
    AUTO_FREE void *bytes = allocate(1, CHUNK_SIZE);
    for (const struct row *row = load->rows; !error && row < load->rows + load->count; row++) {
        struct packed packed = {bytes, row_stored_size(row), row->codec};
        error = pread_all(fd, bytes, packed.size, row->offset);
        int is_right =
            error ? 1 : packed_is_chunk(&packed, &(struct blob){row->raw_size, row->hash});
        TRY(is_right);
        if (!is_right)
            error = ENODATA;
        if (packs && !error)
            TRY(pack_writer_put(packs, row->hash, &packed));
    }
    return load_outcome(remote, name, error);
}

/* The packs that are still in doubt. */
struct check {
    struct remote *remote;
    struct load *loads;
    struct remote_file *files; /* one for each load */
    size_t count;
    int folder; /* in which they are read */
    size_t end;
    atomic_size_t next;
    uint64_t total_bytes;
    _Atomic uint64_t read_bytes;
};

static int reread_some(void *context, unsigned worker) {
    struct check *check = context;
    for (size_t i; (i = check->next++) < check->end;) {
        TRY(staging_check_interruption());
        int result = load_read(check->remote, check->folder, &check->loads[i], NULL);
        if (result == -OUTCOME_RETRY) /* a shortage says nothing of the pack */
            return result;
        if (result < 0)
            remote_find(check->remote, REMOTE_PACK, check->files[i].id)->is_damaged = true;
        check->read_bytes += check->files[i].size;
        if (worker == 0)
            progress_show("Checking", check->read_bytes, check->total_bytes);
    }
    return 0;
}

static int reread(struct check *check, int folder, size_t first, size_t end) {
    check->folder = folder;
    check->next = first;
    check->end = end;
    return run_parallel(worker_count(end - first), reread_some, check);
}

static int reread_in_place(struct check *check) {
    const struct remote_address *address = &check->remote->address;
    AUTO_CLOSE int root = open(address->target, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return root < 0 ? fail_errno(errno, "cannot reach %s", address->name)
                    : reread(check, root, 0, check->count);
}

/* In rounds that take at most half the room on a disk that a program may be using. */
static int fetch_and_reread(struct check *check) {
    struct remote *remote = check->remote;
    for (size_t first = 0, end; first < check->count; first = end) {
        uint64_t room = folder_space(remote->staging.fd) / 2, bytes = check->files[first].size;
        for (end = first + 1; end < check->count && bytes + check->files[end].size <= room; end++)
            bytes += check->files[end].size;
        CLEANUP(staging_close) struct tmpdir arrivals = TMPDIR_INIT;
        TRY(staging_open(&arrivals, remote->staging.path));
        TRY(remote_fetch(remote, &arrivals, check->files + first, end - first,
                         (struct gauge){"Fetching", check->read_bytes, check->total_bytes}));
        TRY(reread(check, arrivals.fd, first, end));
    }
    return 0;
}

static void keep_doubtful(struct check *check) {
    size_t kept = 0;
    check->total_bytes = 0;
    for (const struct load *load = check->loads; load < check->loads + check->count; load++) {
        const struct remote_file *file = remote_find(check->remote, REMOTE_PACK, load->rows->pack);
        if (row_is_there(check->remote, load->rows) && !file->matches_id) {
            check->total_bytes += file->size;
            check->files[kept] = *file;
            check->loads[kept++] = *load;
        }
    }
    check->count = kept;
}

int packs_check(struct remote *remote, const struct row *rows, size_t row_count) {
    size_t count;
    AUTO_FREE struct load *loads = loads_of(rows, row_count, &count);
    AUTO_FREE struct remote_file *files = allocate(count, sizeof *files);
    struct check check = {remote, loads, files, .count = count};
    keep_doubtful(&check);
    if (!check.count)
        return 0;
    if (remote->address.is_folder)
        return reread_in_place(&check);
    TRY(remote_compare_checksums(remote, files, check.count));
    keep_doubtful(&check);
    return fetch_and_reread(&check);
}
