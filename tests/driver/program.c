#include "tests/driver/program.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/module/bounded_read.h"
#include "common/module/code.h"

static int compare_to_name(const void *name, const void *item) {
    return strcmp(name, *(char *const *)item);
}

/* Each item begins with its name. */
static long find_named(const char *name, const void *items, size_t count, size_t item_size) {
    const char *found = count ? bsearch(name, items, count, item_size, compare_to_name) : NULL;
    return found ? (found - (const char *)items) / (long)item_size : -1;
}

long program_find_kernel(const struct program *program, const char *name) {
    const struct image_symbols *symbols = &program->symbols;
    return find_named(name, symbols->kernels, symbols->kernel_count, sizeof *symbols->kernels);
}

long program_find_global(const struct program *program, const char *name) {
    const struct image_symbols *symbols = &program->symbols;
    return find_named(name, symbols->globals, symbols->global_count, sizeof *symbols->globals);
}

void program_add_fixup(struct program *program, struct fixup fixup) {
    fixup.next = program->fixups;
    program->fixups = duplicate(&fixup, sizeof fixup);
}

void kernel_set_parameter(struct kernel_code *kernel, size_t index, struct parameter parameter) {
    if (index >= kernel->parameter_count) {
        struct parameter *grown = allocate((index + 1) * sizeof *grown);
        for (size_t i = 0; i < kernel->parameter_count; i++)
            grown[i] = kernel->parameters[i];
        free(kernel->parameters);
        kernel->parameters = grown;
        kernel->parameter_count = index + 1;
    }
    kernel->parameters[index] = parameter;
}

void program_free(struct program *program) {
    for (size_t i = 0; i < program->symbols.kernel_count; i++)
        free(program->kernels[i].parameters);
    for (size_t i = 0; i < program->symbols.global_count; i++)
        free(program->values[i].bytes);
    for (struct fixup *fixup = program->fixups, *next; fixup; fixup = next) {
        next = fixup->next;
        free(fixup);
    }
    free(program->kernels);
    free(program->values);
    image_symbols_free(&program->symbols);
    free(program);
}

static int read_code(enum image_format format, const struct image_source *code, void *context) {
    struct program *program = context;
    if (program->has_code)
        return 0;
    return format == FORMAT_CUBIN ? program_read_cubin(program, code)
                                  : program_read_ptx(program, code);
}

static CUresult reject_image(void) {
    complain("%s", failure_text());
    return CUDA_ERROR_INVALID_IMAGE;
}

static CUresult program_new(const struct image_source *source, struct program **ret_program) {
    struct image_symbols symbols;
    if (image_symbols_read(source, CAPABILITY, &symbols) < 0)
        return reject_image();

    struct program *program = allocate(sizeof *program);
    program->symbols = symbols;
    program->values = allocate(symbols.global_count * sizeof *program->values);
    program->kernels = allocate(symbols.kernel_count * sizeof *program->kernels);
    for (size_t i = 0; i < symbols.kernel_count; i++)
        program->kernels[i] = (struct kernel_code){.name = symbols.kernels[i],
                                                   .twin = twin_named(symbols.kernels[i])};
    if (image_visit_code(source, CAPABILITY, read_code, program) < 0) {
        program_free(program);
        return reject_image();
    }
    *ret_program = program;
    return CUDA_SUCCESS;
}

CUresult program_from_image(const void *image, struct program **ret_program) {
    REQUIRE(image, INVALID_VALUE);
    const void *bytes;
    size_t size;
    if (image_locate(image, &bytes, &size) < 0)
        return reject_image();
    struct image_source source = source_in_memory(bytes, size);
    return program_new(&source, ret_program);
}

CUresult program_from_file(const char *path, struct program **ret_program) {
    REQUIRE(path, INVALID_VALUE);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    REQUIRE(fd >= 0 && fstat(fd, &status) == 0, FILE_NOT_FOUND);
    struct image_source source = {.fd = fd, .size = (uint64_t)status.st_size};
    return program_new(&source, ret_program);
}
