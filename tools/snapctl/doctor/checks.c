#include "tools/snapctl/doctor/checks.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/preload.h"

#define LOW_SPACE GIB

void doctor_note(struct doctor *doctor, const char *check, enum verdict verdict, const char *remedy,
                 const char *detail_format, ...) {
    if (array_reserve(&doctor->findings, &doctor->capacity, doctor->count + 1,
                      sizeof *doctor->findings))
        must(NULL);
    doctor->findings[doctor->count++] =
        (struct finding){check, verdict, verdict ? remedy : NULL, TEXT_OF_ARGUMENTS(detail_format)};
}

void doctor_free(struct doctor *doctor) {
    for (size_t i = 0; i < doctor->count; i++)
        free(doctor->findings[i].detail);
    free(doctor->findings);
}

void doctor_check_library(struct doctor *doctor) {
    char path[PATH_MAX];
    bool usable = preload_find_library(path) == 0 && preload_check_path(path) == 0;
    doctor_note(doctor, "library", usable ? VERDICT_OK : VERDICT_FAIL,
                "install gpusnap again, and move its bin and lib only together", "%s",
                usable ? path : failure_text());
}

static const struct file_system {
    unsigned long magic;
    const char *name;
    const char *caveat;
} file_systems[] = {
    {EXT4_SUPER_MAGIC, "ext4", ""},
    {XFS_SUPER_MAGIC, "xfs", ""},
    {BTRFS_SUPER_MAGIC, "btrfs", ""},
    {0x2fc12fc1, "zfs", ""},
    {NFS_SUPER_MAGIC, "nfs", ""},
    {0x65735546, "fuse", ""},
    {TMPFS_MAGIC, "tmpfs", "; fast, but it takes RAM, and is lost at a reboot"},
    {OVERLAYFS_SUPER_MAGIC, "overlayfs", "; a container's own layer is lost with the container"},
    {0, "an unknown file system", ""},
};

int doctor_find_existing(char *path, struct statfs *ret_status) {
    while (statfs(path, ret_status) < 0) {
        if (errno != ENOENT)
            return -errno;
        const char *parent = dirname(path);
        memmove(path, parent, strlen(parent) + 1);
    }
    return 0;
}

static void note_unreadable(const char *id, void *doctor) {
    doctor_note(
        doctor, "store", VERDICT_WARN, "repair that file, or give it up with `snapctl forget`",
        "no older pack is freed while snapshots/%s.snapshot is unreadable: %s", id, failure_text());
}

static int look_at_snapshots(struct doctor *doctor, const char *path) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    TRY(store_open(path, STORE_READ, &store));
    return store_list(store, note_unreadable, doctor, &infos, &count);
}

void doctor_check_store(struct doctor *doctor, const char *path) {
    static const char remedy[] = "choose another folder with GPUSNAP_STORE or --store";
    if (look_at_snapshots(doctor, path) < 0) {
        doctor_note(doctor, "store", VERDICT_FAIL, remedy, "%s", failure_text());
        return;
    }
    AUTO_FREE char *folder = must(strdup(path));
    struct statfs status;
    int error = -doctor_find_existing(folder, &status);
    if (!error && faccessat(AT_FDCWD, folder, W_OK | X_OK, AT_EACCESS) < 0)
        error = errno;
    if (error) {
        /* Restoring needs no more than reading. */
        doctor_note(doctor, "store", VERDICT_WARN, remedy, "nothing can be saved to %s: %s", path,
                    strerror(error));
        return;
    }

    const struct file_system *system = file_systems;
    while (system->magic && system->magic != (unsigned long)status.f_type)
        system++;
    uint64_t free_bytes = status.f_bavail * (uint64_t)status.f_bsize;
    doctor_note(doctor, "store", free_bytes < LOW_SPACE ? VERDICT_WARN : VERDICT_OK,
                "a first snapshot takes as much as the program's device memory: make room",
                "%s%s: %s free on %s%s", path, strcmp(folder, path) ? " (not made yet)" : "",
                size_text(free_bytes).text, system->name, system->caveat);
}

void doctor_check_huge_pages(struct doctor *doctor) {
    char modes[128] = "";
    AUTO_CLOSE int fd = open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY | O_CLOEXEC);
    (void)pread_all(fd, modes, sizeof modes - 1, 0);
    bool on = strstr(modes, "[always]") || strstr(modes, "[madvise]");
    doctor_note(doctor, "huge pages", on ? VERDICT_OK : VERDICT_WARN,
                "run `echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled`",
                "transparent huge pages are %s", on ? "on" : "off, which slows pinning memory");
}
