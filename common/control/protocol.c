#include "common/control/protocol.h"

#include <inttypes.h>
#include <stdio.h>

socklen_t control_address(uint64_t pid_namespace, pid_t pid, struct sockaddr_un *ret_address) {
    *ret_address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(ret_address->sun_path + 1, sizeof ret_address->sun_path - 1,
                          "gpusnap/%" PRIu64 "/%d", pid_namespace, (int)pid);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

uint64_t control_stop_slice_ms(unsigned attempt) {
    return (uint64_t)250 << (attempt < 8 ? attempt : 8);
}
