/* Usage: context_storage primary|created. Keeps values in the driver's private per-context
 * storage, as each CUDA runtime does. */
#include <string.h>

#include "harness/gpu.h"

static const CUuuid table_id = {"\xc6\x93\x33\x6e\x11\x21\xdf\x11\xa8\xc3\x68\xf3\x55\xd8\x95\x93"};

static const struct {
    CUresult (*put)(CUcontext, void *key, void *value,
                    void (*destroy)(CUcontext, void *key, void *value));
    CUresult (*remove)(CUcontext, void *key);
    CUresult (*get)(void **ret_value, CUcontext, void *key);
} * storage;

static CUcontext context;
static bool primary;
static char kept_key, removed_key;
static unsigned destructions;

static void count_destruction(CUcontext owner, void *key, void *value) {
    (void)owner;
    if (key == &kept_key)
        ++*(unsigned *)value;
}

static void step(void) {
    void *value = NULL;
    /* The storage is reached without passing the gate, so wait at an ordinary call first. */
    CHECK(cuCtxSynchronize());
    CHECK(storage->get(&value, context, &kept_key));
    EXPECT(value == &destructions);
    report(storage->get(&value, context, &removed_key), "removed");
    report(destructions, "destructions");
}

static void count(void) {
    report(destructions, "destructions");
}

static void end_context(void) {
    CHECK(primary ? cuDevicePrimaryCtxReset(0) : cuCtxDestroy(context));
    count();
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    primary = strcmp(argv[1], "primary") == 0;
    CHECK(cuInit(0));
    if (primary)
        context = open_gpu();
    else
        CHECK(cuCtxCreate(&context, NULL, 0, 0));
    CHECK(cuGetExportTable((const void **)&storage, &table_id));
    CHECK(storage->put(context, &kept_key, &destructions, count_destruction));
    CHECK(storage->put(context, &removed_key, &destructions, count_destruction));
    CHECK(storage->remove(context, &removed_key));
    return serve(COMMANDS({"step", step}, {"count", count}, {"end_context", end_context}), NULL);
}
