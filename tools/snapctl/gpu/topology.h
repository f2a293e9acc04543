/* Where GPUs and drives are attached, as sysfs tells it. `sysfs` is where that is mounted. */
#pragma once

#include <sys/types.h>

#define NO_NODE (-1)

struct attachment {
    char root[32]; /* the PCIe root, such as "pci0000:00"; empty if it is unknown */
    int node;      /* the NUMA node, or NO_NODE */
};

/* `bus` is as the driver spells it, such as "0000:3B:00.0". */
struct attachment attachment_of_gpu(const char *sysfs, const char *bus);

/* Of a file system's device. A volume made of several drives has only what they all share. */
struct attachment attachment_of_drive(const char *sysfs, dev_t device);
