/* Makes the private calls that cuBLAS and cuFFT were seen to make, on the simulated driver. */
#include <string.h>

#include "harness/gpu.h"

typedef void visitor(void *data, CUfunction function, const char *name);

static const CUuuid context_table_id = {
    "\x21\x31\x8c\x60\x97\x14\x32\x48\x8c\xa6\x41\xff\x73\x24\xc8\xf2"};
static const CUuuid module_table_id = {
    "\x6e\x16\x3f\xbe\xb9\x58\x44\x4d\x83\x5c\xe1\x82\xaf\xf1\x99\x1e"};

static CUresult (*get_id)(CUcontext, uint64_t *);
static CUresult (*get_inner)(CUcontext, CUstream, uint64_t *);
static CUresult (*use_inner)(CUcontext, uint64_t);
static CUresult (*visit_functions)(CUcontext, CUmodule, visitor *, void *);

static CUcontext context;
static CUstream stream;
static CUfunction first_function;
static uint64_t first_id, inner;

static void *entry(const CUuuid *id, size_t index) {
    const void *table;
    CHECK(cuGetExportTable(&table, id));
    return ((void *const *)table)[index];
}

static void pick(void *ret_function, CUfunction function, const char *name) {
    if (strcmp(name, "count_up") == 0)
        *(CUfunction *)ret_function = function;
}

static CUfunction load_privately(void) {
    CUfunction function = NULL;
    CHECK(visit_functions(context, load_kernels(), pick, &function));
    return function;
}

static void step(void) {
    uint64_t id;
    CHECK(get_id(context, &id));
    EXPECT(id == first_id);
    report(result_of(first_function, stream), "first");
    report(result_of(load_privately(), stream), "fresh");
}

static void take_inner_stream(void) {
    CHECK(get_inner(context, stream, &inner));
}

static void use_inner_stream(void) {
    CHECK(use_inner(context, inner));
}

int main(void) {
    CHECK(cuInit(0));
    CHECK(cuCtxCreate(&context, NULL, 0, 0));
    stream = new_stream();
    get_id = entry(&context_table_id, 4);
    use_inner = entry(&context_table_id, 39);
    get_inner = entry(&context_table_id, 51);
    visit_functions = entry(&module_table_id, 7);
    CHECK(get_id(context, &first_id));
    first_function = load_privately();
    return serve(COMMANDS({"step", step}, {"take_inner_stream", take_inner_stream},
                          {"use_inner_stream", use_inner_stream}),
                 NULL);
}
