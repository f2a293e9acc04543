/* The workload, beside one mapping whose memory is not this process's alone to move: it is shared
 * with another member of a team, as between NCCL's ranks, or it is on the host. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness/workload.h"
#include "team.h"

#define SIZE (2 * MIB)
#define AS_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static const CUmemLocation device = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
static CUmemGenericAllocationHandle handle;
static CUdeviceptr window;
static CUfunction fill, mix;
static uint32_t turn;

static void map(void) {
    CHECK(cuMemAddressReserve(&window, SIZE, 0, 0, 0));
    CHECK(cuMemMap(window, SIZE, 0, handle, 0));
    CHECK(cuMemSetAccess(window, SIZE,
                         &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
}

static void create(CUmemLocation location, CUmemAllocationHandleType type) {
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = type, .location = location};
    CHECK(cuMemCreate(&handle, SIZE, &properties, 0));
    map();
    launch_over(fill, NULL, window, SIZE, 1);
    CHECK(cuCtxSynchronize());
}

/* Sends a descriptor or, given -1, receives one. */
static int pass(int fd) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {.msg_iov = &byte,
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    EXPECT((fd < 0 ? recvmsg(TEAM_RECEIVING_END, &message, 0)
                   : sendmsg(TEAM_SENDING_END, &message, 0)) == 1);
    memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

static void export(void) {
    int fd;
    create(device, AS_DESCRIPTOR);
    CHECK(cuMemExportToShareableHandle(&fd, handle, AS_DESCRIPTOR, 0));
    EXPECT(close(pass(fd)) == 0);
}

static void import(void) {
    int fd = pass(-1);
    CHECK(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, AS_DESCRIPTOR));
    EXPECT(close(fd) == 0);
    map();
}

static void on_host(void) {
    create((CUmemLocation){.type = CU_MEM_LOCATION_TYPE_HOST_NUMA}, CU_MEM_HANDLE_TYPE_NONE);
}

static void mix_window(void) {
    static uint32_t copy[SIZE / sizeof(uint32_t)];
    launch_over(mix, NULL, window, SIZE, ++turn);
    CHECK(cuCtxSynchronize());
    CHECK(cuMemcpy((uintptr_t)copy, window, SIZE));
    report(digest_host(copy, SIZE), "digest");
}

static void release(void) {
    CHECK(cuMemUnmap(window, SIZE));
    CHECK(cuMemRelease(handle));
    CHECK(cuMemAddressFree(window, SIZE));
}

int main(void) {
    workload_open();
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    mix = function_of(module, "mix");
    return serve(COMMANDS({"export", export}, {"import", import}, {"on_host", on_host},
                          {"mix", mix_window}, {"release", release}),
                 workload_commands);
}
