/* Checks that the kernels in the given fatbin code and decode chunks exactly as the CPU does. */
#include <dlfcn.h>

#include "common/base/util.h"
#include "common/gpu/driver.h"
#include "tests/unit/codec/samples.h"

#define CHUNKS (SAMPLE_COUNT * 256)
#define UNWRITTEN 0xa5
#define LEAST(i) ((i) / SAMPLE_COUNT % 2 ? 40960U : 0U)

#define EXPECT(condition) TRY((condition) ? 0 : fail(OUTCOME_FAILED, "chunk %u: %s", i, #condition))

static struct floats_group raw[CHUNKS][FLOATS_GROUPS], decoded[CHUNKS][FLOATS_GROUPS];
static struct pinned {
    _Alignas(FLOATS_ALIGNMENT) unsigned char coded[CHUNKS][sizeof *raw];
    struct floats_job jobs[CHUNKS];
} * pinned;
static CUdeviceptr memory;
static CUmodule module;

static int run(const char *name) {
    CUfunction kernel;
    struct floats_job *jobs = pinned->jobs;
    TRY(DRIVER_CALL(cuModuleGetFunction, &kernel, module, name));
    TRY(DRIVER_CALL(cuLaunchKernel, kernel, CHUNKS, 1, 1, FLOATS_LANES, 1, 1, 0, NULL,
                    (void *[]){&jobs}, NULL));
    return DRIVER_CALL(cuCtxSynchronize);
}

static int check_encoding(void) {
    memset(pinned, UNWRITTEN, sizeof *pinned);
    for (unsigned i = 0; i < CHUNKS; i++) {
        sample_make(i % SAMPLE_COUNT, i / SAMPLE_COUNT, raw[i]);
        pinned->jobs[i].raw = memory + i * sizeof *raw;
        pinned->jobs[i].coded = (uintptr_t)pinned->coded[i];
        pinned->jobs[i].size = LEAST(i);
    }
    TRY(DRIVER_CALL(cuMemcpyHtoD_v2, memory, raw, sizeof raw));
    TRY(run("gpusnap_encode_floats"));
    for (unsigned i = 0; i < CHUNKS; i++) {
        static _Alignas(FLOATS_ALIGNMENT) unsigned char wanted[sizeof *raw];
        memset(wanted, UNWRITTEN, sizeof wanted);
        size_t size = floats_encode(raw[i], wanted);
        if (size == 0 || size < LEAST(i))
            memcpy(wanted, raw[i], size = sizeof *raw);
        EXPECT(pinned->jobs[i].size == size);
        EXPECT(memcmp(pinned->coded[i], wanted, sizeof wanted) == 0);
    }
    return 0;
}

/* Where the CPU refuses, the GPU must write nothing. */
static int check_decoding(bool is_damaged) {
    TRY(DRIVER_CALL(cuMemsetD8_v2, memory, UNWRITTEN, sizeof raw));
    TRY(run("gpusnap_decode_floats"));
    TRY(DRIVER_CALL(cuMemcpyDtoH_v2, decoded, memory, sizeof decoded));
    for (unsigned i = 0; i < CHUNKS; i++) {
        static struct floats_group wanted[FLOATS_GROUPS];
        memset(wanted, UNWRITTEN, sizeof wanted);
        if (pinned->jobs[i].size == sizeof wanted)
            memcpy(wanted, pinned->coded[i], sizeof wanted);
        else
            (void)floats_decode(pinned->coded[i], pinned->jobs[i].size, wanted);
        EXPECT(memcmp(decoded[i], wanted, sizeof wanted) == 0);
        EXPECT(is_damaged || memcmp(decoded[i], raw[i], sizeof wanted) == 0);
    }
    return 0;
}

static void damage(void) {
    unsigned state = 1;
    for (unsigned i = 0; i < CHUNKS; i++) {
        for (unsigned n = 0; n < i % 50; n++)
            pinned->coded[i][rand_r(&state) % 384] = (unsigned char)rand_r(&state);
        if (i % 3 == 0)
            pinned->jobs[i].size = (uint64_t)rand_r(&state) % 8192 * 8;
    }
}

static int check_all(const char *fatbin) {
    CUcontext context;
    if (!driver_load(DRIVER_FROM_DISK, dlsym))
        return fail(OUTCOME_FAILED, "cannot load the driver");
    TRY(DRIVER_CALL(cuInit, 0));
    TRY(DRIVER_CALL(cuCtxCreate_v2, &context, 0, 0));
    TRY(DRIVER_CALL(cuModuleLoad, &module, fatbin));
    TRY(DRIVER_CALL(cuMemAlloc_v2, &memory, sizeof raw));
    TRY(DRIVER_CALL(cuMemAllocHost_v2, (void **)&pinned, sizeof *pinned));
    TRY(check_encoding());
    TRY(check_decoding(false));
    damage();
    return check_decoding(true);
}

int main(int count, char **words) {
    if (count == 2 && check_all(words[1]) == 0)
        return 0;
    (void)fprintf(stderr, "%s\n", count == 2 ? failure_text() : "usage: float_kernels FATBIN");
    return 1;
}
