#include "common/base/numa.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/host_limits.h"
#include "common/base/util.h"

#define NODES_MAX 1024

/* Returns whether the thread may run on any CPU of the node. */
static bool find_cpus(const char *root, int node, cpu_set_t *ret_allowed, cpu_set_t *ret_near) {
    if (node < 0 || sched_getaffinity(0, sizeof *ret_allowed, ret_allowed) < 0)
        return false;
    char name[64], list[4096];
    (void)snprintf(name, sizeof name, "sys/devices/system/node/node%d/cpulist", node);
    host_read(root, name, list, sizeof list);

    CPU_ZERO(ret_near);
    const char *at = list; /* such as "0-15,32,34" */
    do {
        uint64_t first = host_take_number(&at), last = first;
        if (*at == '-') {
            at++;
            last = host_take_number(&at);
        }
        for (uint64_t cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, ret_near);
    } while (*at++ == ',');
    CPU_AND(ret_near, ret_near, ret_allowed);
    return CPU_COUNT(ret_near) > 0;
}

struct node_visit node_enter_under(const char *root, int node) {
    struct node_visit visit = {0};
    cpu_set_t near;
    visit.moved = find_cpus(root, node, &visit.before, &near) && !CPU_EQUAL(&near, &visit.before) &&
                  sched_setaffinity(0, sizeof near, &near) == 0;
    return visit;
}

struct node_visit node_enter(int node) {
    return node_enter_under("", node);
}

void node_leave(struct node_visit *visit) {
    if (visit->moved)
        (void)sched_setaffinity(0, sizeof visit->before, &visit->before);
    visit->moved = false;
}

unsigned node_cpu_count(int node) {
    unsigned count = cpu_count();
    cpu_set_t allowed, near;
    return find_cpus("", node, &allowed, &near) ? MIN(count, (unsigned)CPU_COUNT(&near)) : count;
}

void node_prefer(void *start, size_t size, int node) {
    if (node < 0 || node >= NODES_MAX)
        return;
    uint64_t mask[NODES_MAX / 64] = {0};
    mask[node / 64] = (uint64_t)1 << (node % 64);
    uintptr_t lead = (uintptr_t)start % PAGE_BYTES;
    int saved_errno = errno;
    /* The kernel reads one bit fewer than it is told. */
    (void)syscall(SYS_mbind, (uintptr_t)start - lead, size + lead, (long)MPOL_PREFERRED, mask,
                  NODES_MAX + 1L, 0L);
    errno = saved_errno;
}
