#include "common/base/host_limits.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <unistd.h>

#include "common/base/util.h"

#define TEXT_MAX 4096

/* The limit that the cgroup in this folder sets, of version 1 or 2. */
typedef uint64_t limit_reader(const char *folder, int version);

void host_read(const char *folder, const char *name, char *ret_text, size_t size) {
    int saved_errno = errno;
    char path[PATH_MAX];
    bool fits = (size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path;
    AUTO_CLOSE int fd = fits ? openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = fd < 0 ? 0 : read(fd, ret_text, size - 1);
    ret_text[MAX(length, 0)] = '\0';
    errno = saved_errno;
}

uint64_t host_take_number(const char **text) {
    size_t digits = 0;
    uint64_t number = 0;
    for (; **text >= '0' && **text <= '9'; digits++)
        number = number * 10 + (uint64_t)(*(*text)++ - '0');
    return digits >= 1 && digits <= 19 ? number : NO_LIMIT;
}

static uint64_t read_number(const char *folder, const char *name) {
    char text[32];
    host_read(folder, name, text, sizeof text);
    return host_take_number(&(const char *){text});
}

/* The number on the line that starts with `key`. */
static uint64_t find_number(const char *text, const char *key, uint64_t otherwise) {
    const char *at = strstr(text, key);
    while (at && at != text && at[-1] != '\n')
        at = strstr(at + 1, key);
    if (!at)
        return otherwise;
    at += strlen(key);
    at += strspn(at, " ");
    uint64_t number = host_take_number(&at);
    return number == NO_LIMIT ? otherwise : number;
}

static bool lists(const char *list, const char *controller) {
    for (size_t length; *list; list += length + (list[length] == ',')) {
        length = strcspn(list, ",");
        if (length == strlen(controller) && memcmp(list, controller, length) == 0)
            return true;
    }
    return false;
}

/* Cuts up the text, whose lines are "id:controllers:path". A host may mix the two versions, and
 * then version 2 has only the controllers that version 1 lacks. */
static const char *find_cgroup(char *text, const char *controller, int *ret_version) {
    const char *found = NULL;
    for (char *line; (line = strsep(&text, "\n"));) {
        (void)strsep(&line, ":");
        const char *list = strsep(&line, ":");
        if (!line || *line != '/' || (*list && !lists(list, controller)))
            continue;
        found = line;
        *ret_version = *list ? 1 : 2;
        if (*list)
            break;
    }
    return found;
}

static bool exists(const char *path) {
    int saved_errno = errno;
    bool found = access(path, F_OK) == 0;
    errno = saved_errno;
    return found;
}

/* The least of the limits of the process's cgroup and of those above it. */
static uint64_t tightest(const char *root, const char *controller, limit_reader *read_limit) {
    char text[TEXT_MAX], folder[PATH_MAX];
    host_read(root, "proc/self/cgroup", text, sizeof text);
    int version = 0;
    const char *path = find_cgroup(text, controller, &version);
    /* Dots lead out of the cgroup namespace, to a cgroup that is not mounted here. */
    if (!path || strncmp(path, "/..", 3) == 0)
        return NO_LIMIT;
    size_t top = (size_t)snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root,
                                  version == 1 ? "/" : "", version == 1 ? controller : "");
    if (top + strlen(path) >= sizeof folder)
        return NO_LIMIT;

    /* A container may have its own cgroup mounted at the top, and yet see the host's whole path. */
    for (path += path[1] == '\0';; path = strchrnul(path + 1, '/')) {
        memcpy(folder + top, path, strlen(path) + 1);
        if (!*path || exists(folder))
            break;
    }
    uint64_t least = NO_LIMIT;
    for (char *end = strchr(folder, '\0'); end; end = strrchr(folder + top, '/')) {
        *end = '\0';
        uint64_t limit = read_limit(folder, version);
        least = MIN(least, limit);
    }
    return least;
}

static uint64_t read_quota(const char *folder, int version) {
    char text[48];
    host_read(folder, version == 1 ? "cpu.cfs_quota_us" : "cpu.max", text, sizeof text);
    const char *at = text;
    uint64_t quota_us = host_take_number(&at);
    if (quota_us == NO_LIMIT)
        return NO_LIMIT;
    at += *at == ' ';
    uint64_t period_us =
        version == 1 ? read_number(folder, "cpu.cfs_period_us") : host_take_number(&at);
    if (period_us == 0 || period_us == NO_LIMIT)
        return NO_LIMIT;
    return MAX(quota_us / period_us + (quota_us % period_us != 0), 1);
}

uint64_t cpu_quota_under(const char *root) {
    return tightest(root, "cpu", read_quota);
}

unsigned cpu_count(void) {
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t quota = cpu_quota_under("");
    return (unsigned)MIN((uint64_t)MAX(count, 1), quota);
}

unsigned worker_count(uint64_t shares) {
    const unsigned most = 16; /* more only contend for memory */
    unsigned cpus = shares > 1 ? cpu_count() : 1;
    return (unsigned)MIN(shares, MIN(cpus, most));
}

static uint64_t read_available(const char *folder, int version) {
    uint64_t limit = read_number(folder, version == 1 ? "memory.limit_in_bytes" : "memory.max");
    uint64_t high = version == 1 ? NO_LIMIT : read_number(folder, "memory.high");
    limit = MIN(limit, high);
    /* Version 1 spells no limit as nearly 2^63. */
    if (limit > INT64_MAX / 2)
        return NO_LIMIT;
    uint64_t used = read_number(folder, version == 1 ? "memory.usage_in_bytes" : "memory.current");
    if (used == NO_LIMIT)
        return limit;

    /* Unlike "file" and "cache", these leave out tmpfs and locked pages, which cannot be dropped.
     */
    char text[TEXT_MAX];
    host_read(folder, "memory.stat", text, sizeof text);
    uint64_t cached =
        find_number(text, version == 1 ? "total_active_file " : "active_file ", 0) +
        find_number(text, version == 1 ? "total_inactive_file " : "inactive_file ", 0);
    used -= MIN(used, cached);
    return limit - MIN(limit, used);
}

uint64_t memory_available_under(const char *root) {
    char text[256];
    host_read(root, "proc/meminfo", text, sizeof text);
    uint64_t available_kib = find_number(text, "MemAvailable:", NO_LIMIT);
    uint64_t available = tightest(root, "memory", read_available);
    return available_kib > available / KIB ? available : available_kib * KIB;
}

uint64_t memory_available(void) {
    return memory_available_under("");
}
