/* Holds COUNT allocations of SIZE bytes, and answers each line on stdin with their digest. */
#include <inttypes.h>

#include "benchmarks/device.h"
#include "common/base/util.h"

int main(int argc, char **argv) {
    bool has_weights = argc == 4 && strcmp(argv[3], "weights") == 0;
    if (argc != 3 && !has_weights)
        errx(2, "usage: scale COUNT SIZE [weights]");
    uint64_t count = positive_number(argv[1]), size = positive_number(argv[2]);
    if (size % sizeof(uint64_t))
        errx(2, "SIZE must be a multiple of 8");

    device_open();
    struct blocks blocks = blocks_create(count, size);
    if (has_weights)
        blocks_fill_with_weights(blocks);
    for (char line[16]; fgets(line, sizeof line, stdin); (void)fflush(stdout))
        printf("%016" PRIx64 "\n", blocks_digest(blocks));
    return 0;
}
