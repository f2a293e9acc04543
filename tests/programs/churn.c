/* Replaces about half of its objects in each step. After a replay the driver hands out values that
 * the program still holds for other objects, and the two must never be confused. */
#include "harness/gpu.h"

#define SLOTS 12

static struct slot {
    CUstream stream;
    CUevent event;
    CUmodule module;
    CUfunction count_up;
    CUdeviceptr buffer;
    size_t size;
} slots[SLOTS];

static unsigned random_state = 1;

static unsigned random_below(unsigned limit) {
    return (unsigned)rand_r(&random_state) % limit;
}

static void create(struct slot *slot) {
    CHECK(cuStreamCreateWithPriority(&slot->stream, random_below(2), -(int)random_below(3)));
    slot->event = new_event(random_below(2) ? CU_EVENT_DISABLE_TIMING : CU_EVENT_DEFAULT);
    slot->module = load_kernels();
    slot->count_up = function_of(slot->module, "count_up");
    slot->size = sizeof(uint32_t) * (1 + random_below(50000));
    slot->buffer = allocate(slot->size);
    launch_over(function_of(slot->module, "fill"), slot->stream, slot->buffer, slot->size,
                random_state);
}

static void destroy(struct slot *slot) {
    CHECK(cuStreamSynchronize(slot->stream));
    CHECK(cuStreamDestroy(slot->stream));
    CHECK(cuEventDestroy(slot->event));
    CHECK(cuModuleUnload(slot->module));
    CHECK(cuMemFree(slot->buffer));
}

static void describe(int index) {
    const struct slot *slot = &slots[index];
    for (const struct slot *other = slots; other < slot; other++)
        EXPECT(other->stream != slot->stream && other->event != slot->event &&
               other->module != slot->module && other->count_up != slot->count_up);
    int priority;
    float ms;
    CHECK(cuStreamGetPriority(slot->stream, &priority));
    CHECK(cuEventRecord(slot->event, slot->stream));
    report(-priority, "urgency %d", index);
    report(result_of(slot->count_up, slot->stream), "counter %d", index);
    report(cuEventElapsedTime(&ms, slot->event, slot->event), "timing %d", index);
    report(digest_device(slot->buffer, slot->size), "buffer %d", index);
}

static void step(void) {
    for (int i = 0; i < SLOTS / 2; i++) {
        struct slot *slot = &slots[random_below(SLOTS)];
        destroy(slot);
        create(slot);
    }
    for (int i = 0; i < SLOTS; i++)
        describe(i);
}

int main(void) {
    open_gpu();
    for (int i = 0; i < SLOTS; i++)
        create(&slots[i]);
    return serve(COMMANDS({"step", step}), NULL);
}
