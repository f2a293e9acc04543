/* Passes handles to a private table of the simulated driver, and gets a function from it, as cuFFT
 * does with the real one. */
#include "harness/gpu.h"

static const CUuuid table_id = {"simulated-table!"};

static const struct {
    size_t size;
    CUresult (*get_function)(CUmodule, CUfunction *ret_function, const char *name);
    CUresult (*use_stream)(CUstream);
} * table;

static CUmodule module;
static CUstream stream;
static CUfunction held;

static void step(void) {
    CUfunction fresh;
    CHECK(table->use_stream(stream));
    CHECK(table->get_function(module, &fresh, "count_hidden"));
    report(result_of(fresh, stream), "fresh");
    report(result_of(held, stream), "held");
}

int main(void) {
    open_gpu();
    module = load_kernels();
    stream = new_stream();
    CHECK(cuGetExportTable((const void **)&table, &table_id));
    CHECK(table->get_function(module, &held, "count_up"));
    return serve(COMMANDS({"step", step}), NULL);
}
