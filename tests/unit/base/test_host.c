#include <criterion/criterion.h>
#include <errno.h>

#include "common/base/host_limits.h"
#include "common/base/util.h"
#include "tests/unit/base/made_up.h"

#define OWN "proc/self/cgroup"
#define TOP "sys/fs/cgroup"

TestSuite(host, .init = made_up_open, .fini = made_up_remove);

Test(host, missing_files_set_no_limit_and_leave_errno) {
    made_up_put(OWN, "0::/gone\n");
    errno = EDOM;
    uint64_t quota = cpu_quota_under(made_up_root), room = memory_available_under(made_up_root);
    cr_expect(errno == EDOM && quota == NO_LIMIT && room == NO_LIMIT);
}

Test(host, the_tightest_quota_above_is_rounded_up) {
    made_up_put(OWN, "0::/pod/box/job\n");
    made_up_put(TOP "/pod/box/job/cpu.max", "max 100000\n");
    made_up_put(TOP "/pod/box/cpu.max", "800000 100000\n");
    made_up_put(TOP "/pod/cpu.max", "125000 50000\n");
    made_up_put(TOP "/other/cpu.max", "100000 100000\n");
    cr_expect_eq(cpu_quota_under(made_up_root), 3);
}

Test(host, version_1_has_its_controllers_on_a_mixed_host) {
    made_up_put(OWN, "5:cpuset:/other\n4:cpuacct,cpu:/job\n0::/other\n");
    made_up_put(TOP "/cpu/cpu.cfs_quota_us", "-1\n");
    made_up_put(TOP "/cpu/cpu.cfs_period_us", "100000\n");
    made_up_put(TOP "/cpu/job/cpu.cfs_quota_us", "400000\n");
    made_up_put(TOP "/cpu/job/cpu.cfs_period_us", "100000\n");
    cr_expect_eq(cpu_quota_under(made_up_root), 4);
}

Test(host, a_container_sees_only_the_end_of_its_path) {
    made_up_put(TOP "/cpu.max", "600000 100000\n");
    made_up_put(TOP "/job/cpu.max", "1000 100000\n");
    made_up_put(OWN, "0::/docker/1f2e\n");
    cr_expect_eq(cpu_quota_under(made_up_root), 6);
    made_up_put(OWN, "0::/\n");
    cr_expect_eq(cpu_quota_under(made_up_root), 6);
    made_up_put(OWN, "0::/docker/1f2e/job\n");
    cr_expect_eq(cpu_quota_under(made_up_root), 1);
    made_up_put(OWN, "0::/../job\n");
    cr_expect_eq(cpu_quota_under(made_up_root), NO_LIMIT);
}

Test(host, a_garbled_quota_is_none) {
    made_up_put(OWN, "\nnonsense\n1:\n0::/\n");
    const char *texts[] = {"", "100000", "100000 0", "x y", "100000000000000000000 1"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        made_up_put(TOP "/cpu.max", texts[i]);
        cr_expect_eq(cpu_quota_under(made_up_root), NO_LIMIT, "%s", texts[i]);
    }
}

Test(host, the_file_cache_is_room_and_tmpfs_is_not) {
    made_up_put("proc/meminfo", "MemTotal:  900 kB\nMemFree:  1 kB\nMemAvailable:     64 kB\n");
    cr_expect_eq(memory_available_under(made_up_root), 64 * KIB);

    made_up_put(OWN, "0::/pod/job\n");
    made_up_put(TOP "/pod/job/memory.max", "max\n");
    made_up_put(TOP "/pod/memory.max", "10000\n");
    made_up_put(TOP "/pod/memory.high", "max\n");
    made_up_put(TOP "/pod/memory.current", "9000\n");
    made_up_put(TOP "/pod/memory.stat",
                "file 5320\nshmem 5000\ninactive_file 300\nactive_file 20\n");
    cr_expect_eq(memory_available_under(made_up_root), 1320);

    made_up_put(TOP "/pod/job/memory.high", "5000\n");
    made_up_put(TOP "/pod/job/memory.current", "4900\n");
    cr_expect_eq(memory_available_under(made_up_root), 100);
    made_up_put(TOP "/pod/job/memory.current", "5100\n");
    cr_expect_eq(memory_available_under(made_up_root), 0);
}

Test(host, the_memory_of_version_1) {
    made_up_put(OWN, "4:memory:/job\n0::/\n");
    made_up_put(TOP "/memory/memory.limit_in_bytes", "9223372036854771712\n");
    cr_expect_eq(memory_available_under(made_up_root), NO_LIMIT);

    made_up_put(TOP "/memory/job/memory.limit_in_bytes", "10000\n");
    made_up_put(TOP "/memory/job/memory.usage_in_bytes", "7000\n");
    made_up_put(TOP "/memory/job/memory.stat",
                "inactive_file 1\nactive_file 2\ntotal_inactive_file 400\ntotal_active_file 50\n");
    cr_expect_eq(memory_available_under(made_up_root), 3450);
    made_up_put("proc/meminfo", "MemAvailable: 2 kB\n");
    cr_expect_eq(memory_available_under(made_up_root), 2 * KIB);
}
