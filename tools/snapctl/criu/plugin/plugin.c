/* Has CRIU pass over the GPU devices that a forked worker has inherited. snapctl has refused all
 * other devices by then, and gives a copy new ones in their place. */
#include <errno.h>
#include <sys/stat.h>

#define HOOK __attribute__((visibility("default")))

HOOK int cr_plugin_dump_file(int fd, int id);
HOOK int cr_plugin_handle_device_vma(int fd, const struct stat *status);

int cr_plugin_handle_device_vma(int fd, const struct stat *status) {
    (void)fd;
    return S_ISCHR(status->st_mode) ? 0 : -ENOTSUP;
}

int cr_plugin_dump_file(int fd, int id) {
    (void)id;
    struct stat status;
    return fstat(fd, &status) < 0 ? -ENOTSUP : cr_plugin_handle_device_vma(fd, &status);
}
