#include "tools/snapctl/gpu/topology.h"

#include <ctype.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/text.h"

#define STACKING_MAX 8

static const struct attachment unknown = {.node = NO_NODE};

/* Leaves the text empty if it cannot be read. */
static void read_attribute(const char *folder, const char *name, char ret_text[16]) {
    AUTO_FREE char *path = text_format("%s/%s", folder, name);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, ret_text, 15);
    ret_text[MAX(length, 0)] = '\0';
}

/* `folder` is a device's real path, which leads through its root. The nearest device on the way
 * that has a node gives it. */
static struct attachment attachment_at(char *folder) {
    static const char prefix[] = "/devices/";
    char *root = strstr(folder, "/devices/pci");
    if (!root)
        return unknown;
    root += strlen(prefix);
    struct attachment attachment = unknown;
    snprintf(attachment.root, sizeof attachment.root, "%.*s", (int)strcspn(root, "/"), root);
    for (char *slash, node[16] = ""; !*node && (slash = strrchr(root, '/')); *slash = '\0') {
        read_attribute(folder, "numa_node", node);
        attachment.node = *node ? (int)strtol(node, NULL, 10) : NO_NODE;
    }
    return attachment;
}

struct attachment attachment_of_gpu(const char *sysfs, const char *bus) {
    char *rest;
    unsigned long domain = strtoul(bus, &rest, 16);
    AUTO_FREE char *link = text_format("%s/bus/pci/devices/%04lx%s", sysfs, domain, rest);
    for (char *letter = link + strlen(sysfs); *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    AUTO_FREE char *folder = realpath(link, NULL);
    return folder ? attachment_at(folder) : unknown;
}

static struct attachment attachment_of_block(const char *link, unsigned depth);

/* Adds the drives that one of a volume's folders links to, and returns how many there now are. */
static int add_parts(const char *volume, const char *list, unsigned depth, int count,
                     struct attachment *shared) {
    AUTO_FREE char *folder = text_format("%s/%s", volume, list);
    AUTO_LISTING struct listing parts = listing_read(AT_FDCWD, folder);
    for (int i = 0; i < parts.count; i++) {
        AUTO_FREE char *link = text_format("%s/%s", folder, parts.entries[i]->d_name);
        struct attachment part = attachment_of_block(link, depth + 1);
        if (count++ == 0)
            *shared = part;
        if (strcmp(part.root, shared->root) != 0)
            shared->root[0] = '\0';
        if (part.node != shared->node)
            shared->node = NO_NODE;
    }
    return count;
}

static struct attachment attachment_of_block(const char *link, unsigned depth) {
    AUTO_FREE char *folder = depth < STACKING_MAX ? realpath(link, NULL) : NULL;
    if (!folder)
        return unknown;
    char partition[16];
    read_attribute(folder, "partition", partition);
    if (*partition)
        *strrchr(folder, '/') = '\0';

    /* RAID and LVM list their drives in the first, and NVMe its paths in the second. */
    struct attachment shared = unknown;
    int count = add_parts(folder, "slaves", depth, 0, &shared);
    count = add_parts(folder, "multipath", depth, count, &shared);
    return count ? shared : attachment_at(folder);
}

struct attachment attachment_of_drive(const char *sysfs, dev_t device) {
    AUTO_FREE char *link = text_format("%s/dev/block/%u:%u", sysfs, major(device), minor(device));
    return attachment_of_block(link, 0);
}
