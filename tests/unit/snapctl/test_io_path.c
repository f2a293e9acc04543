/* Reads a made-up sysfs of a host with two sockets. */
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "tests/unit/snapctl/scratch.h"
#include "tools/snapctl/base/text.h"
#include "tools/snapctl/doctor/checks.h"

#define GPU "devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0"
#define NEAR "devices/pci0000:3a/0000:3a:01.0/0000:3c:00.0"
#define BESIDE "devices/pci0000:5d/0000:5d:00.0/0000:5e:00.0"
#define FAR "devices/pci0000:ae/0000:ae:00.0/0000:af:00.0"
#define VIRTUAL "devices/virtual/block"

/* Makes the folders on the way to it. */
static char *place(const char *name) {
    char *path = text_format("%s/%s", scratch_path, name);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    return path;
}

static void put(const char *name, const char *text) {
    AUTO_FREE char *path = place(name);
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT, 0600);
    cr_assert_eq(pwrite_all(fd, text, strlen(text), 0), 0);
}

static void link_to(const char *name, const char *folder) {
    AUTO_FREE char *path = place(name);
    AUTO_FREE char *target = place(folder);
    mkdir(target, 0700);
    cr_assert_eq(symlink(target, path), 0);
}

static void set_up(void) {
    scratch_store_open();
    put(GPU "/numa_node", "0\n");
    put(NEAR "/numa_node", "0\n");
    put(BESIDE "/numa_node", "0\n");
    put(FAR "/numa_node", "1\n");
    link_to("bus/pci/devices/0000:3b:00.0", GPU);
}

TestSuite(io_path, .init = set_up, .fini = scratch_remove);

static struct io_support io_support;

static void expect_io_path(const char *drive_folder, enum verdict verdict, const char *words) {
    if (drive_folder)
        link_to("dev/block/259:1", drive_folder);
    CLEANUP(doctor_free) struct doctor doctor = {0};
    struct attachment drive = attachment_of_drive(scratch_path, makedev(259, 1));
    doctor_check_io_path(&doctor, 0, io_support,
                         attachment_of_gpu(scratch_path, "00000000:3B:00.0"), &drive);
    cr_assert_eq(doctor.count, 1);
    cr_expect_eq(doctor.findings[0].verdict, verdict);
    cr_expect(strstr(doctor.findings[0].detail, words), "%s", doctor.findings[0].detail);
}

Test(io_path, a_partition_under_the_root_of_the_gpu) {
    put(NEAR "/nvme/nvme0/nvme0n1/nvme0n1p1/partition", "1\n");
    expect_io_path(NEAR "/nvme/nvme0/nvme0n1/nvme0n1p1", VERDICT_OK,
                   "share PCIe root pci0000:3a; both on NUMA node 0");
}

Test(io_path, a_partition_of_an_array_on_the_other_socket) {
    link_to(VIRTUAL "/md0/slaves/nvme2n1", FAR "/nvme/nvme2/nvme2n1");
    put(VIRTUAL "/md0/md0p1/partition", "1\n");
    expect_io_path(VIRTUAL "/md0/md0p1", VERDICT_WARN,
                   "root pci0000:3a and the drive under pci0000:ae; on NUMA nodes 0 and 1");
}

Test(io_path, a_volume_has_only_what_its_drives_share) {
    link_to(VIRTUAL "/dm-0/slaves/nvme0n1", NEAR "/nvme/nvme0/nvme0n1");
    link_to(VIRTUAL "/dm-0/slaves/nvme1n1", VIRTUAL "/nvme1n1");
    link_to(VIRTUAL "/nvme1n1/multipath/nvme1c1n1", BESIDE "/nvme/nvme1/nvme1c1n1");
    expect_io_path(VIRTUAL "/dm-0", VERDICT_OK,
                   "the drive has no one PCIe root that is known; both on NUMA node 0");
}

Test(io_path, a_host_that_names_no_node) {
    put(NEAR "/numa_node", "-1\n");
    expect_io_path(NEAR "/virtio0/block/vda", VERDICT_OK, "pci0000:3a; no NUMA node to compare");
}

Test(io_path, a_file_system_without_a_drive) {
    expect_io_path(NULL, VERDICT_OK, "the drive has no one PCIe root that is known; no NUMA node");
}

Test(io_path, cufile_is_named_as_a_path_only_when_chosen) {
    io_support.cufile = CUFILE_WITHOUT_MODULE;
    expect_io_path(NULL, VERDICT_OK,
                   "by O_DIRECT, and warm ones through the page cache; cuFile has only");
    io_support.cufile = CUFILE_DIRECT;
    expect_io_path(NULL, VERDICT_OK,
                   "by O_DIRECT, and warm ones through the page cache; cuFile can go direct");
    io_support.reading = READING_CUFILE;
    expect_io_path(NULL, VERDICT_OK, "all packs through cuFile");
    io_support.reading = READING_CACHED;
    expect_io_path(NULL, VERDICT_OK, "all packs through the page cache");
}

Test(io_path, cufile_is_forced_and_absent) {
    io_support = (struct io_support){READING_CUFILE, CUFILE_ABSENT};
    expect_io_path(NULL, VERDICT_FAIL, "cuFile is absent");
}
