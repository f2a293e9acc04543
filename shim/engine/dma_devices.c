#include "shim/engine/dma_devices.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <unistd.h>

#include "common/base/loaded_libraries.h"
#include "common/base/util.h"
#include "shim/core/settings.h"
#include "shim/engine/multi_host.h"

static const char *way_round_network(void) {
    return settings()->is_single_host ? "; --single-host changes neither MPI, nor UCX, nor a "
                                        "setting of NCCL's that was there"
                                      : "; for NCCL, start it with `snapctl run --single-host`";
}

void dma_devices_describe(struct preflight *preflight) {
    static const struct {
        const char *pattern;
        bool is_for_network;
    } devices[] = {
        {"/dev/infiniband/uverbs*", true},
        {"/dev/gdrdrv", true},
        {"/dev/nvidia-fs*", false},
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
                            devices[i].is_for_network ? way_round_network() : "");
    }
    if (folder)
        (void)closedir(folder);
}
