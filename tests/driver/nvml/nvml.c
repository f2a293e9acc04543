/* As much of NVML as shows whether it works in a restored copy. */
#include <sys/stat.h>
#include <unistd.h>

#include "tests/driver/core.h"
#include "tests/driver/node.h"

enum {
    SUCCESS,
    UNINITIALIZED,
    INVALID_ARGUMENT,
    OPERATING_SYSTEM = 17
};

EXPORT int nvmlInit_v2(void);
EXPORT int nvmlShutdown(void);
EXPORT int nvmlDeviceGetCount_v2(unsigned *ret_count);
EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **ret_device);
EXPORT int nvmlDeviceGetMemoryInfo(const void *device, uint64_t ret_total_free_used[3]);
EXPORT int nvmlDeviceGetUtilizationRates(const void *device, unsigned ret_percents[2]);
EXPORT int nvmlEventSetCreate(void **ret_set);

static unsigned users;
static pid_t opener;
static struct node node;
static int inherited = -1;
static bool is_attached; /* a handle is void from a shutdown until it is asked for again */

/* A child must open NVML for itself, and does so through its parent's descriptors. */
static int check(void) {
    return users && opener == getpid() ? SUCCESS : UNINITIALIZED;
}

static void checkpoint(bool is_out) {
    if (check() == SUCCESS)
        (is_out ? node_close : node_open)(&node);
}

/* The real one loads the driver too. */
extern void (*simnvml_checkpoint)(bool is_out);

int nvmlInit_v2(void) {
    simnvml_checkpoint = checkpoint;
    if (check() != SUCCESS) {
        struct stat status;
        inherited = users ? node.device : inherited;
        if (inherited >= 0 && (fstat(inherited, &status) < 0 || status.st_rdev != 0))
            return OPERATING_SYSTEM;
        users = 0;
        is_attached = false;
        opener = getpid();
        node_open(&node);
    }
    users++;
    return SUCCESS;
}

int nvmlShutdown(void) {
    if (check() != SUCCESS)
        return UNINITIALIZED;
    if (!--users)
        node_close(&node);
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *ret_count) {
    *ret_count = 1;
    return check();
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **ret_device) {
    if (index)
        return INVALID_ARGUMENT;
    *ret_device = &is_attached;
    is_attached = true;
    return check();
}

int nvmlDeviceGetMemoryInfo(const void *device, uint64_t ret_total_free_used[3]) {
    ret_total_free_used[0] = GIB;
    if (check() != SUCCESS)
        return UNINITIALIZED;
    return device == &is_attached && is_attached ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUtilizationRates(const void *device, unsigned ret_percents[2]) {
    ret_percents[0] = ret_percents[1] = 0;
    return nvmlDeviceGetMemoryInfo(device, (uint64_t[3]){0});
}

int nvmlEventSetCreate(void **ret_set) {
    *ret_set = &node;
    return check();
}
