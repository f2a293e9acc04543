/* Shares blocks and an event by IPC handles, which travel in files. A command's first word is the
 * slot that it acts on. */
#include <dlfcn.h>
#include <stdio.h>

#include "harness/pointer.h"

static struct slot {
    CUdeviceptr address;
    size_t size;
} slots[8];

struct offer {
    CUipcMemHandle handle;
    size_t size;
};

static CUfunction fill, mix, slow_fill;
static CUstream stream;
static CUevent event;
static uint32_t turn;

static struct slot *next_slot(void) {
    uint64_t index = next_number();
    EXPECT(index < COUNT_OF(slots));
    return &slots[index];
}

static void write_next_file(const void *bytes, size_t size) {
    FILE *file = fopen(next_word(), "we");
    EXPECT(file && fwrite(bytes, size, 1, file) == 1);
    EXPECT(fclose(file) == 0);
}

static void read_next_file(void *bytes, size_t size) {
    FILE *file = fopen(next_word(), "re");
    EXPECT(file && fread(bytes, size, 1, file) == 1);
    EXPECT(fclose(file) == 0);
}

static void report_digest(const struct slot *slot) {
    CHECK(cuStreamSynchronize(stream));
    report(digest_device(slot->address, slot->size), "digest");
}

/* allocate SLOT SIZE */
static void allocate_slot(void) {
    struct slot *slot = next_slot();
    slot->size = next_number();
    slot->address = allocate(slot->size);
    launch_over(fill, stream, slot->address, slot->size, ++turn);
    report_digest(slot);
}

static void free_slot(void) {
    CHECK(cuMemFree(next_slot()->address));
}

/* export SLOT OFFSET FILE */
static void export(void) {
    const struct slot *slot = next_slot();
    struct offer offer = {.size = slot->size};
    CHECK(cuIpcGetMemHandle(&offer.handle, slot->address + next_number()));
    write_next_file(&offer, sizeof offer);
}

/* open SLOT FILE; reports the first slot that has the same address. */
static void open_slot(void) {
    struct slot *slot = next_slot(), *same = slots;
    struct offer offer;
    read_next_file(&offer, sizeof offer);
    slot->size = offer.size;
    CUresult status =
        cuIpcOpenMemHandle(&slot->address, offer.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    report(status, "status");
    while (same->address != slot->address)
        same++;
    if (status == CUDA_SUCCESS)
        report(same - slots, "same as");
}

static void close_slot(void) {
    struct slot *slot = next_slot();
    report(cuIpcCloseMemHandle(slot->address), "status");
    slot->address = 0;
}

static void mix_slot(void) {
    const struct slot *slot = next_slot();
    launch_over(mix, stream, slot->address, slot->size, ++turn);
    report_digest(slot);
}

static void peek(void) {
    report(read_word(next_slot()->address), "word");
}

static void describe(void) {
    describe_pointer("block", next_slot()->address);
}

static void export_event(void) {
    CUipcEventHandle handle;
    if (!event)
        event = new_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    CHECK(cuIpcGetEventHandle(&handle, event));
    write_next_file(&handle, sizeof handle);
}

static void open_event(void) {
    CUipcEventHandle handle;
    read_next_file(&handle, sizeof handle);
    CHECK(cuIpcOpenEventHandle(&event, handle));
}

static void destroy_event(void) {
    CHECK(cuEventDestroy(event));
    event = NULL;
}

/* Replies before the slot is written, so only the event keeps `consume` from overtaking it. */
static void produce(void) {
    const struct slot *slot = next_slot();
    launch_slowly(slow_fill, stream, slot->address, slot->size, ++turn);
    CHECK(cuEventRecord(event, stream));
}

static void consume(void) {
    CHECK(cuStreamWaitEvent(stream, event, 0));
    mix_slot();
    report(cuEventSynchronize(event), "synchronize");
    report(cuEventQuery(event), "query");
}

/* Only the memory engine can then suspend it. */
static void take_managed(void) {
    CUdeviceptr block;
    CHECK(cuMemAllocManaged(&block, KIB, CU_MEM_ATTACH_GLOBAL));
}

static void move_to_second_gpu(void) {
    CUcontext context;
    CHECK(cuCtxCreate(&context, NULL, 0, 1));
    mix = function_of(load_kernels(), "mix");
    stream = new_stream();
}

static void resume_itself(void) {
    int (*resume)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "gpusnap_resume");
    report((uint64_t)resume(), "status");
}

int main(void) {
    open_gpu();
    CUmodule module = load_kernels();
    fill = function_of(module, "fill");
    mix = function_of(module, "mix");
    slow_fill = function_of(module, "slow_fill");
    stream = new_stream();
    return serve(COMMANDS({"allocate", allocate_slot}, {"free", free_slot}, {"export", export},
                          {"open", open_slot}, {"close", close_slot}, {"mix", mix_slot},
                          {"peek", peek}, {"describe", describe}, {"export_event", export_event},
                          {"open_event", open_event}, {"destroy_event", destroy_event},
                          {"produce", produce}, {"consume", consume},
                          {"take_managed", take_managed}, {"second_gpu", move_to_second_gpu},
                          {"resume", resume_itself}),
                 NULL);
}
