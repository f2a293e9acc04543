/* A rank that did not create its team's multicast object. `join CALL` makes one call on it. */
#include <string.h>

#include "harness/workload.h"

#define SIZE (2 * MIB)

static CUmemGenericAllocationHandle team, memory;
static CUdeviceptr address;

static CUmemGenericAllocationHandle create(void) {
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CHECK(cuMemCreate(&handle, SIZE, &properties, 0));
    return handle;
}

#define IF_NAMED(call, ...)                                                                        \
    if (strcmp(name, #call) == 0)                                                                  \
    CHECK(call(team, __VA_ARGS__))

static void join(void) {
    const char *name = next_word();
    IF_NAMED(cuMulticastUnbind, 0, 0, SIZE);
    IF_NAMED(cuMulticastBindMem, 0, memory, 0, SIZE, 0);
    IF_NAMED(cuMulticastBindMem_v2, 0, 0, memory, 0, SIZE, 0);
    IF_NAMED(cuMulticastBindAddr, 0, address, SIZE, 0);
    IF_NAMED(cuMulticastBindAddr_v2, 0, 0, address, SIZE, 0);
}

int main(void) {
    const CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    int fd;
    workload_open();
    CHECK(cuMemExportToShareableHandle(&fd, create(), type, 0));
    CHECK(cuMemImportFromShareableHandle(&team, (void *)(intptr_t)fd, type));
    memory = create();
    CHECK(cuMemAddressReserve(&address, SIZE, 0, 0, 0));
    CHECK(cuMemMap(address, SIZE, 0, memory, 0));
    return serve(COMMANDS({"join", join}), workload_commands);
}
