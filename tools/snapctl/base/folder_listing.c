#include "tools/snapctl/base/folder_listing.h"

#include <errno.h>

#include "tools/snapctl/base/caller.h"

static int is_listed(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

struct listing listing_read(int parent, const char *path) {
    struct dirent **entries = NULL;
    int fd = openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int count = fd < 0 ? -1 : scandirat(fd, ".", &entries, is_listed, versionsort);
    caller_note_failure(count < 0);
    return (struct listing){fd, count < 0 ? -errno : count, entries};
}

void listing_free(struct listing *listing) {
    for (int i = 0; i < listing->count; i++)
        free(listing->entries[i]);
    free(listing->entries);
    close_pointed(&listing->fd);
}
