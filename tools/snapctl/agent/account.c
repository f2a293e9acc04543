#include "tools/snapctl/agent/account.h"

#include <errno.h>
#include <fts.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/names.h"
#include "common/store/open.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"

#define BLOCK_BYTES 512
#define GC_PATIENCE_NS (5 * NS_PER_S)
#define FOLDER_QUOTAS 3 /* the store, what a program writes for its dump, and CRIU's image */

static const char *const store_parts[] = {"packs", "snapshots", NAMES_FOLDER};

static int take_worker_slot(const struct account *account) {
    AUTO_FREE char *path = text_format("%s/workers", account->folder);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return fail_errno(errno, "cannot open %s", path);
    for (off_t slot = 0; slot < ACCOUNT_WORKERS_MAX; slot++)
        if (fcntl(fd, F_OFD_SETLK, &(struct flock){F_WRLCK, .l_start = slot, .l_len = 1}) == 0)
            return 0;
    return fail(OUTCOME_RETRY, "the agent is at work on %d of your requests already",
                ACCOUNT_WORKERS_MAX);
}

int account_open(struct account *account) {
    account->folder = text_format("%s/%s", account->settings->folder, account->owner);
    account->store = text_format("%s/store", account->folder);
    if ((mkdir(account->folder, 0700) < 0 && errno != EEXIST) || chmod(account->folder, 0700) < 0)
        return fail_errno(errno, "cannot make the folder %s", account->folder);
    TRY(take_worker_slot(account));
    CLEANUP(store_close_pointed) struct store *store = NULL;
    return store_open(account->store, STORE_WRITE, &store);
}

struct usage {
    uint64_t all, stored;
};

static bool is_stored(const struct account *account, const char *path) {
    bool found = false;
    for (size_t i = 0; path_is_under(path, account->store) && i < COUNT_OF(store_parts); i++) {
        const char *rest = path + strlen(account->store);
        found |= path_is_under(rest + (*rest == '/'), store_parts[i]);
    }
    return found;
}

/* An empty file counts as a page, so that their number is bounded too. */
static struct usage measure(const struct account *account) {
    struct usage usage = {0};
    FTS *walk =
        fts_open((char *[]){account->folder, NULL}, FTS_PHYSICAL | FTS_NOCHDIR | FTS_XDEV, NULL);
    for (const FTSENT *entry; walk && (entry = fts_read(walk));) {
        if (entry->fts_info == FTS_DP || entry->fts_info == FTS_NS)
            continue;
        uint64_t bytes = MAX((uint64_t)entry->fts_statp->st_blocks * BLOCK_BYTES, PAGE_BYTES);
        usage.all += bytes;
        usage.stored += is_stored(account, entry->fts_path) ? bytes : 0;
    }
    if (walk)
        (void)fts_close(walk);
    return usage;
}

static int check_bytes(const struct account *account, uint64_t bytes) {
    if (bytes <= account->settings->quota_bytes)
        return 0;
    return fail(OUTCOME_REFUSED,
                "your dumps would take more than your quota of %s; `snapctl forget` some, or keep "
                "fewer with GPUSNAP_KEEP",
                size_text(account->settings->quota_bytes).text);
}

int account_check_folder(const struct account *account) {
    return check_bytes(account, measure(account).all / FOLDER_QUOTAS);
}

int account_check_quota(const struct account *account) {
    struct usage usage = measure(account);
    return check_bytes(account, MAX(usage.stored, usage.all / FOLDER_QUOTAS));
}

void account_free_space(struct store *store) {
    (void)store_gc_with(store,
                        &(struct gc_options){.deadline_ns = monotonic_ns() + GC_PATIENCE_NS});
}

static void share(int folder, const char *name) {
    struct stat status;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 && !(status.st_mode & S_IROTH))
        (void)fchmodat(folder, name, S_ISDIR(status.st_mode) ? 0755 : 0644, 0);
}

void account_share_store(const struct account *account) {
    AUTO_CLOSE int store = open(account->store, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    share(store, ".");
    share(store, MARKER_NAME);
    for (size_t part = 0; part < COUNT_OF(store_parts); part++) {
        AUTO_LISTING struct listing files = listing_read(store, store_parts[part]);
        share(store, store_parts[part]);
        for (int i = 0; i < files.count; i++)
            share(files.fd, files.entries[i]->d_name);
    }
}
