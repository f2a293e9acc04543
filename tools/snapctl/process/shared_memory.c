#include "tools/snapctl/process/shared_memory.h"

#include <errno.h>
#include <sys/mount.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/process/files_set_aside.h"

/* A lock on one byte of the folder needs no file, and ends with its holder. */
static bool claim(const char *id, int *ret_claim) {
    *ret_claim = open(SHARED_MEMORY_FOLDER, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    off_t place = (off_t)(strtoull(id, NULL, 16) >> 2);
    struct flock ours = {.l_type = F_RDLCK, .l_start = place, .l_len = 1}, theirs = ours;
    theirs.l_type = F_WRLCK;
    if (fcntl(*ret_claim, F_OFD_SETLK, &ours) < 0 || fcntl(*ret_claim, F_OFD_GETLK, &theirs) < 0 ||
        theirs.l_type == F_UNLCK)
        return true;
    close_pointed(ret_claim);
    return false;
}

static bool is_block(const struct file *file, const char *folder) {
    return file->writable && !file->grows && !file->deleted && file->travels &&
           S_ISREG(file->mode) && path_is_under(file->path, folder);
}

static bool has_block_in_use(const struct files *files) {
    for (const struct file *file = files->items; file < files_end(files); file++)
        if (is_block(file, SHARED_MEMORY_FOLDER) && path_is_being_written(file->owner, file->path))
            return true;
    return false;
}

/* People also keep stores and data sets there, and a pool its table. */
static bool stays_visible(const struct files *files, const char *path, bool is_folder) {
    bool is_read = false;
    for (const struct file *file = files->items; file < files_end(files); file++) {
        if (is_block(file, path))
            return false;
        is_read |= !file->deleted && strcmp(file->path, path) == 0;
    }
    return is_folder || is_read || text_starts_with(path, SHARED_MEMORY_FOLDER "/gpusnap-");
}

static int mount_own(const struct files *files) {
    AUTO_LISTING struct listing host = listing_read(AT_FDCWD, SHARED_MEMORY_FOLDER);
    struct statvfs system = {0};
    (void)fstatvfs(host.fd, &system);
    AUTO_FREE char *options = text_format("mode=1777,size=%lu", system.f_blocks * system.f_frsize);
    if (mount("shm", SHARED_MEMORY_FOLDER, "tmpfs", MS_NOSUID | MS_NODEV, options) < 0)
        return fail_errno(errno, "cannot give the copy a " SHARED_MEMORY_FOLDER " of its own");
    for (int i = 0; i < host.count; i++) {
        const struct dirent *entry = host.entries[i];
        AUTO_FREE char *path = text_format(SHARED_MEMORY_FOLDER "/%s", entry->d_name);
        bool is_folder = entry->d_type == DT_DIR;
        if (!stays_visible(files, path, is_folder))
            continue;
        AUTO_CLOSE int fd = openat(host.fd, entry->d_name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (fd >= 0 && (is_folder ? mkdir(path, 0) : mknod(path, S_IFREG, 0)) == 0)
            (void)mount(descriptor_path(fd).text, path, NULL, MS_BIND | MS_REC, NULL);
    }
    return 0;
}

int shared_memory_restore(const char *id, const struct files *files, int *ret_claim) {
    return !has_block_in_use(files) && claim(id, ret_claim) ? 0 : mount_own(files);
}
