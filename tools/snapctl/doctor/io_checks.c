/* The checks of the I/O path from the store to each GPU. */
#include <linux/magic.h>
#include <sys/stat.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/doctor/checks.h"
#include "tools/snapctl/gpu/cufile.h"
#include "tools/snapctl/gpu/devices.h"

#define SYSFS "/sys"

static char *compare_roots(struct attachment gpu, struct attachment drive) {
    if (!*gpu.root || !*drive.root)
        return text_format("the %s has no one PCIe root that is known",
                           *gpu.root ? "drive" : "GPU");
    if (strcmp(gpu.root, drive.root) == 0)
        return text_format("GPU and drive share PCIe root %s", gpu.root);
    return text_format("the GPU is under PCIe root %s and the drive under %s", gpu.root,
                       drive.root);
}

static char *compare_nodes(struct attachment gpu, struct attachment drive) {
    if (gpu.node == NO_NODE || drive.node == NO_NODE)
        return text_format("no NUMA node to compare");
    if (gpu.node == drive.node)
        return text_format("both on NUMA node %d", gpu.node);
    return text_format("on NUMA nodes %d and %d", gpu.node, drive.node);
}

static const char *const reach_texts[] = {
    [CUFILE_ABSENT] = "cuFile is absent",
    [CUFILE_BROKEN] = "cuFile does not open",
    [CUFILE_WITHOUT_MODULE] = "cuFile has only its compatibility mode, without nvidia-fs",
    [CUFILE_WITHOUT_DRIVES] =
        "cuFile has only its compatibility mode, as no drive supports nvidia-fs",
    [CUFILE_DIRECT] = "cuFile can go direct",
};

/* Opening is slow, so it is tried only if cuFile is chosen or might go direct. */
static enum cufile_reach find_reach(enum reading reading) {
    if (cufile_load() < 0)
        return CUFILE_ABSENT;
    bool has_module = cufile_has_module();
    if ((has_module || reading == READING_CUFILE) && cufile_open() < 0)
        return CUFILE_BROKEN;
    enum cufile_reach reach = CUFILE_WITHOUT_MODULE;
    if (has_module)
        reach = cufile_has_drives() ? CUFILE_DIRECT : CUFILE_WITHOUT_DRIVES;
    cufile_close();
    return reach;
}

static const char *describe_paths(struct io_support io, bool in_ram) {
    if (io.reading == READING_CUFILE)
        return "all packs through cuFile, as GPUSNAP_IO says";
    if (in_ram)
        return "from RAM, through pinned buffers";
    if (io.reading == READING_CACHED)
        return "all packs through the page cache, as GPUSNAP_IO says";
    if (io.reading == READING_DIRECT)
        return "all packs by O_DIRECT, as GPUSNAP_IO says";
    return "cold packs by O_DIRECT, and warm ones through the page cache";
}

void doctor_check_io_path(struct doctor *doctor, int ordinal, struct io_support io,
                          struct attachment gpu, const struct attachment *drive) {
    AUTO_FREE char *paths =
        text_format("%d: %s; %s", ordinal, describe_paths(io, !drive), reach_texts[io.cufile]);
    if (io.reading == READING_CUFILE && io.cufile <= CUFILE_BROKEN) {
        doctor_note(doctor, "route", VERDICT_FAIL,
                    "unset GPUSNAP_IO; `snapctl restore` says what cuFile lacks", "%s", paths);
        return;
    }
    if (!drive) {
        doctor_note(doctor, "route", VERDICT_OK, NULL, "%s", paths);
        return;
    }
    AUTO_FREE char *roots = compare_roots(gpu, *drive);
    AUTO_FREE char *nodes = compare_nodes(gpu, *drive);
    bool apart = gpu.node != NO_NODE && drive->node != NO_NODE && gpu.node != drive->node;
    doctor_note(doctor, "route", apart ? VERDICT_WARN : VERDICT_OK,
                "for this GPU, a store on a drive of its own node may be faster", "%s; %s; %s",
                paths, roots, nodes);
}

/* Other checks report a store or a GPU that cannot be looked at. */
void doctor_check_io_paths(struct doctor *doctor, const char *store_path, enum reading reading) {
    AUTO_FREE char *folder = must(strdup(store_path));
    struct statfs system;
    struct stat status;
    struct gpus gpus;
    if (doctor_find_existing(folder, &system) < 0 || stat(folder, &status) < 0 ||
        gpus_read(&gpus) < 0)
        return;
    struct attachment drive = attachment_of_drive(SYSFS, status.st_dev);
    struct io_support io = {reading, find_reach(reading)};
    for (size_t i = 0; i < gpus.count; i++)
        doctor_check_io_path(doctor, (int)i, io, attachment_of_gpu(SYSFS, gpus.items[i].bus),
                             system.f_type == TMPFS_MAGIC ? NULL : &drive);
}
