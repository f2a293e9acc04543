#include <criterion/criterion.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/numa.h"
#include "common/base/util.h"
#include "tests/unit/base/made_up.h"

#define CPUS_OF_NODE_1 "sys/devices/system/node/node1/cpulist"

TestSuite(numa, .init = made_up_open, .fini = made_up_remove);

static cpu_set_t allowed(void) {
    cpu_set_t set;
    cr_assert_eq(sched_getaffinity(0, sizeof set, &set), 0);
    return set;
}

Test(numa, a_visit_confines_the_thread_until_it_leaves) {
    cpu_set_t before = allowed();
    if (CPU_COUNT(&before) < 2)
        cr_skip_test("it takes two CPUs");
    int cpu = sched_getcpu();
    char list[64];
    (void)snprintf(list, sizeof list, "1020,%d-%d,1022-4000\n", cpu, cpu);
    made_up_put(CPUS_OF_NODE_1, list);

    struct node_visit visit = node_enter_under(made_up_root, 1);
    cpu_set_t during = allowed();
    cr_expect(CPU_COUNT(&during) == 1 && CPU_ISSET(cpu, &during));
    cr_expect(cpu_count() == 1 && node_cpu_count(0) == 1);
    node_leave(&visit);
    cpu_set_t after = allowed();
    cr_expect(CPU_EQUAL(&before, &after));
}

Test(numa, a_node_without_an_allowed_cpu_is_not_entered) {
    cpu_set_t before = allowed();
    const char *lists[] = {"\n", "1023\n"};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        made_up_put(CPUS_OF_NODE_1, lists[i]);
        for (int node = -1; node <= 2; node++) {
            CLEANUP(node_leave) struct node_visit visit = node_enter_under(made_up_root, node);
            cpu_set_t during = allowed();
            cr_expect(!visit.moved && CPU_EQUAL(&before, &during));
        }
    }
    cr_expect_eq(node_cpu_count(-1), cpu_count());
}

/* Negative if the kernel will not say. */
static int policy_at(void *address) {
    int mode;
    return syscall(SYS_get_mempolicy, &mode, NULL, 0L, address, (long)MPOL_F_ADDR) < 0 ? -1 : mode;
}

Test(numa, a_preference_covers_the_pages_of_its_range) {
    char *pages = mmap(NULL, 3 * PAGE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned node;
    if (policy_at(pages) < 0 || syscall(SYS_getcpu, NULL, &node, NULL) < 0)
        cr_skip_test("memory policies are not allowed here");
    node_prefer(pages, 3 * PAGE_BYTES, -1);
    node_prefer(pages + 8, PAGE_BYTES, (int)node);
    cr_expect_eq(policy_at(pages + PAGE_BYTES), MPOL_PREFERRED);
    cr_expect_eq(policy_at(pages + 2 * PAGE_BYTES), MPOL_DEFAULT);
}
