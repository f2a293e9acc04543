#include "common/module/symbols.h"

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/module/code.h"

int symbols_add_global(struct symbols_builder *builder, const char *name, size_t length,
                       uint64_t size, bool holds_address) {
    struct image_symbols *symbols = &builder->symbols;
    TRY(array_reserve(&symbols->globals, &builder->global_capacity, symbols->global_count + 1,
                      sizeof *symbols->globals));
    char *copy = strndup(name, length);
    if (!copy)
        return fail_memory();
    symbols->globals[symbols->global_count++] = (struct image_global){copy, size, holds_address};
    return 0;
}

int symbols_add_kernel(struct symbols_builder *builder, const char *name, size_t length) {
    struct image_symbols *symbols = &builder->symbols;
    TRY(array_reserve(&symbols->kernels, &builder->kernel_capacity, symbols->kernel_count + 1,
                      sizeof *symbols->kernels));
    char *copy = strndup(name, length);
    if (!copy)
        return fail_memory();
    symbols->kernels[symbols->kernel_count++] = copy;
    symbols->is_nccl |= strstr(copy, "ncclDevKernel") || strstr(copy, "ncclKernel");
    return 0;
}

void symbols_add_call(struct symbols_builder *builder, const char *name, size_t length) {
    static const struct {
        const char *text;
        bool is_prefix;
    } heap_users[] = {
        {"malloc", false},
        {"free", false},
        {"__nv_aligned_device_malloc", true},
        {"__cuda_syscall_aligned_malloc", true},
        {"__cuda_syscall_cnp", true},
        {"cnp", true},
        {"__cudaCDP", true},
        {"cudaLaunchDevice", true},
        {"cudaGraphLaunch", true},
    };
    for (size_t i = 0; i < COUNT_OF(heap_users); i++) {
        size_t wanted = strlen(heap_users[i].text);
        if ((length == wanted || (length > wanted && heap_users[i].is_prefix)) &&
            memcmp(name, heap_users[i].text, wanted) == 0)
            builder->symbols.uses_heap = true;
    }
}

/* Orders kernels and globals alike, since a global begins with its name. */
static int compare_names(const void *left, const void *right) {
    return strcmp(*(char *const *)left, *(char *const *)right);
}

static void merge_globals(struct image_symbols *symbols) {
    struct image_global *globals = symbols->globals;
    if (!globals)
        return;
    qsort(globals, symbols->global_count, sizeof *globals, compare_names);
    struct image_global *last = globals;
    for (size_t i = 1; i < symbols->global_count; i++) {
        if (compare_names(last, &globals[i]) != 0) {
            *++last = globals[i];
            continue;
        }
        last->holds_address |= globals[i].holds_address;
        if (last->size != globals[i].size)
            last->size = 0;
        free(globals[i].name);
    }
    symbols->global_count = (size_t)(last - globals) + 1;
}

static void merge_kernels(struct image_symbols *symbols) {
    char **kernels = symbols->kernels;
    if (!kernels)
        return;
    qsort(kernels, symbols->kernel_count, sizeof *kernels, compare_names);
    size_t kept = 1;
    for (size_t i = 1; i < symbols->kernel_count; i++) {
        if (strcmp(kernels[kept - 1], kernels[i]) != 0)
            kernels[kept++] = kernels[i];
        else
            free(kernels[i]);
    }
    symbols->kernel_count = kept;
}

static int add_code(enum image_format format, const struct image_source *code, void *builder) {
    return format == FORMAT_CUBIN ? symbols_add_cubin(builder, code)
                                  : symbols_add_ptx(builder, code);
}

int image_symbols_read(const struct image_source *source, unsigned capability,
                       struct image_symbols *ret_symbols) {
    struct symbols_builder builder = {0};
    int result = image_visit_code(source, capability, add_code, &builder);
    if (result < 0) {
        image_symbols_free(&builder.symbols);
        return result;
    }
    merge_globals(&builder.symbols);
    merge_kernels(&builder.symbols);
    *ret_symbols = builder.symbols;
    return 0;
}

void image_symbols_free(struct image_symbols *symbols) {
    if (!symbols)
        return;
    for (size_t i = 0; i < symbols->global_count; i++)
        free(symbols->globals[i].name);
    for (size_t i = 0; i < symbols->kernel_count; i++)
        free(symbols->kernels[i]);
    free(symbols->globals);
    free(symbols->kernels);
    *symbols = (struct image_symbols){0};
}
