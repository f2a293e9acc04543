/* Apart from the other kernels, because a module that uses the device's heap cannot be saved. */
extern "C" __global__ void use_heap(void **out) {
    *out = malloc(64);
}
