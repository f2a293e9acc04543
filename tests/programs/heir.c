/* Makes nothing of its own: it is told the addresses and handles of a snapshot that it inherits. */
#include <sys/mman.h>

#include "harness/gpu.h"

static void occupy(void) {
    void *address = (void *)next_number();
    EXPECT(mmap(address, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1,
                0) == address);
}

static void init(void) {
    report(cuInit(0), "status");
}

static void digest(void) {
    CUdeviceptr address = next_number();
    report(digest_device(address, next_number()), "digest");
}

static void peek(void) {
    uint32_t word;
    report(cuMemcpyDtoH(&word, next_number(), sizeof word), "status");
}

static void run(void) {
    CUfunction function = (CUfunction)next_number();
    report(result_of(function, (CUstream)next_number()), "result");
}

int main(void) {
    return serve(COMMANDS({"occupy", occupy}, {"init", init}, {"digest", digest}, {"peek", peek},
                          {"run", run}),
                 NULL);
}
