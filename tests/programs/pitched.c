/* Pitched allocations, small and large. */
#include "harness/gpu.h"

static struct plane {
    size_t width, height, pitch;
    CUdeviceptr address;
} planes[] = {
    {.width = 100, .height = 7}, {.width = 512, .height = 3}, {.width = 5000, .height = 500}};

static CUfunction mix;

static void step(void) {
    for (size_t i = 0; i < COUNT_OF(planes); i++) {
        const struct plane *plane = &planes[i];
        size_t size = plane->pitch * plane->height;
        launch_over(mix, NULL, plane->address, size, 3);
        report(plane->pitch, "pitch %zu", i);
        report(digest_device(plane->address, size), "digest %zu", i);
    }
}

int main(void) {
    open_gpu();
    CUmodule module = load_kernels();
    mix = function_of(module, "mix");
    for (struct plane *plane = planes; plane < planes + COUNT_OF(planes); plane++) {
        CHECK(cuMemAllocPitch(&plane->address, &plane->pitch, plane->width, plane->height, 4));
        launch_over(function_of(module, "fill"), NULL, plane->address, plane->pitch * plane->height,
                    1);
    }
    return serve(COMMANDS({"step", step}), NULL);
}
