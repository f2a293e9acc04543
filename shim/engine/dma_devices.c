#include "shim/engine/dma_devices.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <unistd.h>

#include "common/base/loaded_libraries.h"
#include "common/base/util.h"
#include "shim/engine/multi_host.h"

void dma_devices_describe(struct preflight *preflight) {
    static const struct {
        const char *pattern, *for_nccl;
    } devices[] = {
        {"/dev/infiniband/uverbs*", "; for NCCL, set NCCL_IB_DISABLE=1 and NCCL_NET_PLUGIN=none"},
        {"/dev/gdrdrv", "; for NCCL, set NCCL_GDRCOPY_ENABLE=0"},
        {"/dev/nvidia-fs*", ""},
    };
    struct reasons *reasons = &preflight->reasons;
    /* These work on the program's own buffers too. */
    if (blocker_is_live(BLOCKER_PRIVATE_CALL) &&
        (library_is_loaded("libnvidia-encode.") || library_is_loaded("libnvidia-opticalflow.")))
        reasons_add(reasons, BLOCKS_ENGINES, "the video encoder or the optical flow engine");
    DIR *folder = opendir("/proc/thread-self/fd");
    if (!folder)
        reasons_add(reasons, BLOCKS_ENGINES, "descriptors that cannot be listed (%s)",
                    strerror(errno));
    for (const struct dirent *entry;
         folder && (entry = readdir(folder));) { /* NOLINT(concurrency-mt-unsafe): our own stream */
        char target[64] = "";
        (void)!readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1);
        if (fnmatch("socket:*", target, 0) == 0)
            multi_host_note_socket((int)strtol(entry->d_name, NULL, 10), preflight);
        for (size_t i = 0; i < COUNT_OF(devices); i++)
            if (fnmatch(devices[i].pattern, target, 0) == 0)
                reasons_add(reasons, BLOCKS_ENGINES,
                            "a device that may reach GPU memory by itself (%s): close it%s", target,
                            devices[i].for_nccl);
    }
    if (folder)
        (void)closedir(folder);
}
