#include <criterion/criterion.h>
#include <cuda.h>
#include <stdio.h>

#include "common/base/util.h"
#include "tools/snapctl/snapshot/cuda_names.h"
#include "tools/snapctl/snapshot/log_trace.h"

Test(symbols, what_has_no_name_stays_a_number) {
    cr_expect_str_eq(cuda_name(SYMBOLS_EVENT_FLAGS, 0).text, "CU_EVENT_DEFAULT");
    cr_expect_str_eq(cuda_name(SYMBOLS_PINNED_FLAGS, 0).text, "0");
    cr_expect_str_eq(cuda_name(SYMBOLS_EVENT_FLAGS, 0x103).text,
                     "CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | 0x100");
    cr_expect_str_eq(cuda_name(SYMBOLS_LIMIT, 99).text, "99");
}

static void write_call(const struct record *record, const char *call, void *file) {
    (void)record;
    (void)fprintf(file, "%s\n", call);
}

Test(trace, each_object_is_made_in_its_own_context) {
    char options[] = "7=3", name[] = "fill";
    struct record records[] = {
        {RECORD_CONTEXT, 0xa, .context = {.primary = 1}},
        {RECORD_CONTEXT, 0xb, .context = {.flags = CU_CTX_SCHED_SPIN}},
        {RECORD_LIMIT, .owner = 2, .setting = {CU_LIMIT_STACK_SIZE, 4096, 0}},
        {RECORD_STREAM, 0xc, .owner = 1, .stream = {CU_STREAM_NON_BLOCKING, -2}},
        {RECORD_LIBRARY, 0xd, .name = options, .content = {2048, {1, 0xbeef}}},
        {RECORD_KERNEL, 0xe, .owner = 5, .name = name},
        {RECORD_ATTRIBUTE, .owner = 6, .setting = {ATTRIBUTE_CACHE_CONFIG, 2, 1}},
    };
    AUTO_FREE char *text = NULL;
    size_t size;
    FILE *file = open_memstream(&text, &size);
    log_trace(&(struct log){records, COUNT_OF(records)}, write_call, file);
    cr_assert_eq(fclose(file), 0);
    cr_expect_str_eq(text,
                     "cuDevicePrimaryCtxSetFlags(device 0, CU_CTX_SCHED_AUTO)\n"
                     "cuDevicePrimaryCtxRetain(device 0) = context 0xa\n"
                     "cuCtxSetCurrent(context 0xa)\n"
                     "cuCtxCreate(CU_CTX_SCHED_SPIN, device 0) = context 0xb\n"
                     "cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 4096)\n"
                     "cuCtxSetCurrent(context 0xa)\n"
                     "cuStreamCreateWithPriority(CU_STREAM_NON_BLOCKING, -2) = stream 0xc\n"
                     "cuLibraryLoadData(<image 000000000000beef, 2.0 KiB>, "
                     "CU_JIT_OPTIMIZATION_LEVEL=3) = library 0xd\n"
                     "cuLibraryGetKernel(library 0xd, \"fill\") = kernel 0xe\n"
                     "cuKernelSetCacheConfig(kernel 0xe, CU_FUNC_CACHE_PREFER_L1, device 1)\n");
}
