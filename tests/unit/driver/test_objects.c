#include "tests/unit/driver/fixture.h"

Test(objects, a_reset_kills_handles_and_gives_their_values_to_others, .init = start) {
    CUstream old[8];
    for (size_t i = 0; i < COUNT_OF(old); i++)
        old[i] = new_stream(0);
    OK(cuDevicePrimaryCtxReset(0));
    FAILS(CONTEXT_IS_DESTROYED, cuCtxSynchronize());
    FAILS(INVALID_HANDLE, cuStreamQuery(old[0]));

    CUmodule old_module = module;
    start();
    cr_assert_neq(module, old_module);
    for (size_t i = 0; i < COUNT_OF(old); i++)
        cr_assert_neq(new_stream(0), old[i]);

    CUstream gone = new_stream(0);
    OK(cuStreamDestroy(gone));
    CUstream first = new_stream(0), second = new_stream(0);
    cr_assert(first == gone || second == gone);
}

Test(objects, every_format_places_and_initialises_its_own_globals, .init = start) {
    const char *paths[] = {"kernels.ptx", "kernels.cubin", "kernels-lz4.fatbin"};
    CUdeviceptr out = allocate(4);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        OK(cuModuleLoad(&module, paths[i]));
        OK(LAUNCH("read_constant", NULL, &out));
        cr_assert_eq(word_at(out), 7);
        OK(LAUNCH("count_up", NULL, &out));
        OK(LAUNCH("count_through_pointer", NULL, &out));
        cr_assert_eq(word_at(out), 2);

        CUfunction function;
        size_t offset, size;
        OK(cuModuleGetFunction(&function, module, "slow_fill"));
        OK(cuFuncGetParamInfo(function, 3, &offset, &size));
        cr_assert(offset == 20 && size == 4);
        FAILS(INVALID_VALUE, cuFuncGetParamInfo(function, 4, &offset, &size));
    }
}

Test(objects, a_library_outlives_a_reset_but_its_globals_move, .init = start) {
    CUlibrary library;
    CUkernel kernel;
    CUdeviceptr before, after, out = allocate(4);
    OK(cuLibraryLoadFromFile(&library, "kernels.fatbin", NULL, NULL, 0, NULL, NULL, 0));
    OK(cuLibraryGetKernel(&kernel, library, "use_shared"));
    OK(cuLibraryGetGlobal(&before, NULL, library, "counter"));
    CUlaunchConfig shape = {1, 1, 1, 1, 1, 1, .sharedMemBytes = 64 * KIB};
    FAILS(INVALID_VALUE, cuLaunchKernelEx(&shape, (CUfunction)kernel, (void *[]){&out}, NULL));
    OK(cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 64 * KIB, kernel, 0));

    OK(cuDevicePrimaryCtxReset(0));
    start();
    out = allocate(4);
    OK(cuLaunchKernelEx(&shape, (CUfunction)kernel, (void *[]){&out}, NULL));
    cr_assert_eq(word_at(out), 1);
    OK(cuLibraryGetGlobal(&after, NULL, library, "counter"));
    cr_assert_neq(after, before);
    OK(cuLibraryUnload(library));
}

Test(objects, only_empty_kernels_run_without_a_twin, .init = start) {
    OK(cuModuleLoadData(&module, ".version 7.0 .target sm_75 .address_size 64\n"
                                 ".global .s16 numbers[] = {-1, 2};\n"
                                 ".entry empty() { ret; } .entry other() { trap; }"));
    OK(launch("empty", NULL, NULL));
    FAILS(NOT_SUPPORTED, launch("other", NULL, NULL));
    CUdeviceptr numbers;
    OK(cuModuleGetGlobal(&numbers, NULL, module, "numbers"));
    cr_assert_eq(word_at(numbers), 0x0002ffff);
}

static void count_destruction(CUcontext owner, void *key, void *count) {
    *(int *)count += owner == context && key == &module;
}

Test(objects, a_reset_runs_the_destructors_of_stored_values, .init = start) {
    const CUuuid uuid = {"\xc6\x93\x33\x6e\x11\x21\xdf\x11\xa8\xc3\x68\xf3\x55\xd8\x95\x93"};
    const struct {
        CUresult (*put)(CUcontext, void *, void *, void (*)(CUcontext, void *, void *));
    } * table;
    int count = 0;
    OK(cuGetExportTable((const void **)&table, &uuid));
    OK(table->put(NULL, &module, &count, count_destruction));
    OK(cuDevicePrimaryCtxReset(0));
    cr_assert_eq(count, 1);
}

static void *look_up(const char *name, int version, uint64_t flags) {
    void *function;
    OK(cuGetProcAddress(name, &function, version, flags, NULL));
    return function;
}

Test(objects, lookups_go_by_version_and_flags) {
    const uint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    setenv("SIMCUDA_HIDE", "cuEventQuery,cuMemFree", true);
    cr_assert_eq(look_up("cuCtxSynchronize", 12000, per_thread), (void *)cuCtxSynchronize);
    cr_assert_eq(look_up("cuCtxSynchronize", 13000, 0), (void *)cuCtxSynchronize_v2);
    cr_assert_eq(look_up("cuLaunchKernel", 4000, per_thread), (void *)cuLaunchKernel);
    cr_assert_neq(look_up("cuLaunchKernel", 7000, per_thread), (void *)cuLaunchKernel);
    cr_assert(!look_up("cuLaunchKernel", 3020, 0) && !look_up("cuMemFree", 13000, 0));
    cr_assert(look_up("cuMemFreeHost", 13000, 0) && look_up("cuFutureFeature", 13000, 0));
}

Test(objects, one_call_of_a_name_fails_on_request) {
    setenv("SIMCUDA_FAIL", "cuMemAlloc:2", true);
    start();
    CUdeviceptr address = allocate(4);
    void *host;
    OK(cuMemAllocHost(&host, 4));
    FAILS(OUT_OF_MEMORY, cuMemAlloc(&address, 4));
    OK(cuMemAlloc(&address, 4));
}

Test(objects, all_later_calls_fail_on_request) {
    setenv("SIMCUDA_FAIL", "5+", true);
    start();
    FAILS(UNKNOWN, cuCtxSynchronize());
    FAILS(UNKNOWN, cuStreamQuery(NULL));
}
