#include "tools/snapctl/remote/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/chunk.h"
#include "common/settings/parse_values.h"
#include "common/store/files.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/progress.h"

#define TRANSFER_PREFIX "gpusnap-transfer-"
#define PULL_PREFIX "gpusnap-pull-"
#define PUSH_PREFIX "gpusnap-push-"
#define HEX_4 "[[:xdigit:]][[:xdigit:]][[:xdigit:]][[:xdigit:]]"
#define ID_PATTERN HEX_4 HEX_4 HEX_4 HEX_4
#define PUSHES_MAX 4096
#define LASTING_AGE_S (7 * 24 * 3600)

static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
static atomic_int caught;
static unsigned open_count;

static void note_signal(int number) {
    caught = number;
}

/* A second signal finds the default action again, and one that is ignored stays so. */
static void handle_endings(void (*handler)(int)) {
    struct sigaction wanted = {.sa_handler = handler, .sa_flags = SA_RESETHAND | SA_RESTART}, old;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (sigaction(endings[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            (void)sigaction(endings[i], &wanted, NULL);
}

int staging_check_interruption(void) {
    return caught ? fail(OUTCOME_FAILED, "interrupted; run it again to go on") : 0;
}

void staging_sweep(const char *path) {
    tmpdir_sweep(path, TRANSFER_PREFIX "??????", 0);
    tmpdir_sweep(path, PULL_PREFIX ID_PATTERN, LASTING_AGE_S);
    tmpdir_sweep(path, PUSH_PREFIX ID_PATTERN, LASTING_AGE_S);
}

/* Passes on the result of an attempt to open one. */
static int count_open(int result) {
    if (result == 0 && !open_count++)
        handle_endings(note_signal);
    return result;
}

static bool can_stage_in(const char *folder) {
    struct stat status;
    return folder && stat(folder, &status) == 0 && status.st_uid == geteuid() &&
           access(folder, W_OK) == 0;
}

int staging_open(struct tmpdir *staging, const char *store_path) {
    char temporary[PATH_MAX];
    const char *parent = store_path;
    if (!can_stage_in(parent)) {
        TRY(parse_path(setting_get("TMPDIR") ? setting_get("TMPDIR") : "/var/tmp", temporary));
        parent = temporary;
    }
    staging_sweep(parent);
    return count_open(tmpdir_make(staging, parent, TRANSFER_PREFIX));
}

/* A sum that changes while another's pull moves. */
static uint64_t arrived_bytes(const char *path) {
    AUTO_FREE char *folder = text_format("%s/packs", path);
    AUTO_LISTING struct listing packs = listing_read(AT_FDCWD, folder);
    uint64_t bytes = 0;
    struct stat status;
    for (int i = 0; i < packs.count; i++)
        if (fstatat(packs.fd, packs.entries[i]->d_name, &status, 0) == 0)
            bytes += (uint64_t)status.st_size;
    return bytes;
}

int staging_open_for_pull(struct tmpdir *staging, const char *store_path, const char *id,
                          uint64_t timeout_ms) {
    staging->path = text_format("%s/" PULL_PREFIX "%s", store_path, id);
    uint64_t seen_bytes = arrived_bytes(staging->path);
    for (uint64_t start_ns = monotonic_ns();; sleep_ns(20 * NS_PER_MS)) {
        int error = count_open(tmpdir_claim(staging));
        if (error == -EWOULDBLOCK && (monotonic_ns() - start_ns) / NS_PER_MS >= timeout_ms) {
            uint64_t bytes = arrived_bytes(staging->path);
            if (bytes == seen_bytes)
                return fail(OUTCOME_RETRY, "timed out waiting for another pull of snapshot %s", id);
            seen_bytes = bytes;
            start_ns = monotonic_ns();
        }
        if (error != -EWOULDBLOCK && (error != -ENOENT || access(store_path, F_OK) < 0))
            return error ? fail_errno(-error, "cannot use the folder %s", staging->path) : 0;
        TRY(staging_check_interruption());
        progress_show_wait("Waiting for another pull");
    }
}

int staging_open_for_push(struct tmpdir *staging, const char *remote_path) {
    char host[HOST_NAME_MAX + 1] = ""; /* locks do not reach other hosts on every file system */
    (void)gethostname(host, sizeof host - 1);
    int error = -folder_make(AT_FDCWD, remote_path);
    staging_sweep(remote_path);
    for (unsigned slot = 0; !error && staging->fd < 0; slot++) {
        AUTO_FREE char *owner = text_format("%s %u %u", host, geteuid(), slot);
        free(staging->path);
        staging->path = text_format("%s/" PUSH_PREFIX "%s", remote_path,
                                    file_name(hash_of(owner, strlen(owner)).low, "").text);
        error = count_open(tmpdir_claim(staging));
        if ((error == -EWOULDBLOCK || error == -ENOENT) && slot < PUSHES_MAX)
            error = 0;
    }
    return error ? fail_errno(-error, "cannot write to %s", remote_path) : 0;
}

void staging_release_signals(void) {
    handle_endings(SIG_DFL);
    if (caught)
        (void)kill(getpid(), atomic_exchange(&caught, 0));
}

void staging_close(struct tmpdir *staging) {
    bool was_open = staging->fd >= 0;
    tmpdir_close(staging);
    progress_clear();
    if (was_open && !--open_count)
        staging_release_signals();
}

int staging_create(const struct tmpdir *staging, const char *name, int *ret_fd) {
    AUTO_FREE char *folder = must(strndup(name, strcspn(name, "/")));
    if (strchr(name, '/'))
        (void)mkdirat(staging->fd, folder, 0700);
    *ret_fd = openat(staging->fd, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return *ret_fd < 0 ? fail_errno(errno, "cannot write to %s", staging->path) : 0;
}

int staging_write(const struct tmpdir *staging, const char *name, const void *data, size_t size) {
    int fd;
    TRY(staging_create(staging, name, &fd));
    int error = -file_write(fd, data, size, 0);
    if (close(fd) < 0 && !error)
        error = errno;
    return error ? fail_errno(error, "cannot write %s to %s", size_text(size).text, staging->path)
                 : 0;
}
