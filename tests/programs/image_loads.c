/* Usage: image_loads CALL PATH. Loads an image from a source that is gone right afterwards, and
 * uses every kind of global in it. The file is deleted. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness/gpu.h"

#define PAGE 4096

static CUmodule module;

static void load(const char *call, const char *path, const void *image) {
    CUlibrary library = NULL;
    if (strcmp(call, "cuModuleLoad") == 0)
        CHECK(cuModuleLoad(&module, path));
    else if (strcmp(call, "cuModuleLoadData") == 0)
        CHECK(cuModuleLoadData(&module, image));
    else if (strcmp(call, "cuModuleLoadDataEx") == 0)
        CHECK(cuModuleLoadDataEx(&module, image, 1, (CUjit_option[]){CU_JIT_OPTIMIZATION_LEVEL},
                                 ARGUMENTS((void *)3)));
    else if (strcmp(call, "cuModuleLoadFatBinary") == 0)
        CHECK(cuModuleLoadFatBinary(&module, image));
    else if (strcmp(call, "cuLibraryLoadData") == 0)
        CHECK(cuLibraryLoadData(&library, image, NULL, NULL, 0, NULL, NULL, 0));
    else if (strcmp(call, "cuLibraryLoadFromFile") == 0)
        CHECK(cuLibraryLoadFromFile(&library, path, NULL, NULL, 0, NULL, NULL, 0));
    if (library)
        CHECK(cuLibraryGetModule(&module, library));
    EXPECT(module);
}

/* The image ends at a page that cannot be read, to within its alignment. */
static void load_and_wipe(const char *call, const char *path) {
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC);
    EXPECT(file >= 0);
    size_t size = lseek(file, 0, SEEK_END);
    size_t padded = round_up(size + (strstr(path, ".ptx") ? 1 : 0), 8);
    size_t room = round_up(padded, PAGE);
    char *pages =
        mmap(NULL, room + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(pages != MAP_FAILED && mprotect(pages + room, PAGE, PROT_NONE) == 0);
    char *image = pages + room - padded;
    EXPECT(pread_all(file, image, size, 0) == 0);
    load(call, path, image);
    memset(image, 0xee, size);
    EXPECT(unlink(path) == 0);
}

static void step(void) {
    static const char *const kernels[] = {"count_up", "count_hidden", "read_constant",
                                          "count_through_pointer"};
    for (size_t i = 0; i < COUNT_OF(kernels); i++)
        report(result_of(function_of(module, kernels[i]), NULL), "%s", kernels[i]);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    open_gpu();
    load_and_wipe(argv[1], argv[2]);
    CUdeviceptr constant;
    CHECK(cuModuleGetGlobal(&constant, NULL, module, "constant_value"));
    CHECK(cuMemcpyHtoD(constant, &(uint32_t){0xc0ffee}, sizeof(uint32_t)));
    return serve(COMMANDS({"step", step}), NULL);
}
