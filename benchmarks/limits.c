/* Prints, as JSON, the best rates that the hardware gives: the link each way, a read of GIBIBYTES
 * of device memory, and a read of files in FOLDER. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "benchmarks/device.h"
#include "common/base/failure.h"
#include "common/base/util.h"

#define TRIES 5
#define HUGE_PAGE (2 * MIB)
#define COPY_BYTES GIB
#define COPY_STREAMS_MAX 2 /* one copy engine may not fill the link */
#define READERS 16
#define FILE_BYTES (256 * MIB) /* together, far more than the CPU's caches hold */
#define PIECE_BYTES MIB

static double rate_since(uint64_t start_ns, uint64_t bytes) {
    return (double)bytes * NS_PER_S / (double)(monotonic_ns() - start_ns);
}

static char *map_huge(uint64_t size) {
    char *area =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        err(1, "cannot map %s", size_text(size).text);
    area = (char *)round_up((uintptr_t)area, HUGE_PAGE);
    (void)madvise(area, size, MADV_HUGEPAGE);
    return memset(area, 1, size);
}

static double copy_rate(CUdeviceptr device, char *host, bool to_device) {
    CUstream streams[COPY_STREAMS_MAX];
    for (int i = 0; i < COPY_STREAMS_MAX; i++)
        CHECK(cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING));

    double best = 0;
    for (unsigned attempt = 0; attempt < TRIES * COPY_STREAMS_MAX; attempt++) {
        unsigned used = 1 + attempt % COPY_STREAMS_MAX;
        uint64_t share = COPY_BYTES / used, start_ns = monotonic_ns();
        for (uint64_t i = 0, at = 0; i < used; i++, at += share)
            CHECK(to_device ? cuMemcpyHtoDAsync(device + at, host + at, share, streams[i])
                            : cuMemcpyDtoHAsync(host + at, device + at, share, streams[i]));
        CHECK(cuCtxSynchronize());
        double rate = rate_since(start_ns, COPY_BYTES);
        best = MAX(best, rate);
    }
    return best;
}

/* By the GPU's clock, which leaves the launch out. */
static double read_rate_with(CUdeviceptr data, uint64_t size, unsigned grid, unsigned threads) {
    CUevent start, end;
    CHECK(cuEventCreate(&start, CU_EVENT_DEFAULT));
    CHECK(cuEventCreate(&end, CU_EVENT_DEFAULT));
    uint64_t count = size / 16;
    CUdeviceptr sink;
    CHECK(cuMemAlloc(&sink, sizeof(uint32_t)));

    double best = 0;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        float ms;
        CHECK(cuEventRecord(start, NULL));
        device_launch("read_all", grid, threads, (void *[]){&data, &count, &sink});
        CHECK(cuEventRecord(end, NULL));
        CHECK(cuEventSynchronize(end));
        CHECK(cuEventElapsedTime(&ms, start, end));
        best = MAX(best, (double)size * 1000 / ms);
    }
    CHECK(cuMemFree(sink));
    CHECK(cuEventDestroy(start));
    CHECK(cuEventDestroy(end));
    return best;
}

/* The best shape depends on the GPU, so this tries from a few thread blocks for each processor to
 * one for each tile. */
static double read_rate(CUdeviceptr data, uint64_t size) {
    double best = 0;
    for (unsigned threads = 128; threads <= 1024; threads *= 2) {
        unsigned tiles = (unsigned)(size / 16 / READ_LOADS / threads);
        unsigned full = device_processors() * (2048 / threads);
        const unsigned grids[] = {full / 2, full, 8 * full, tiles};
        for (size_t i = 0; i < COUNT_OF(grids); i++) {
            double rate = read_rate_with(data, size, grids[i], threads);
            best = MAX(best, rate);
        }
    }
    return best;
}

struct files {
    int descriptors[READERS];
    char *pieces;
    bool written;
};

static int write_or_read(void *context, unsigned worker) {
    const struct files *files = context;
    char *piece = files->pieces + worker * PIECE_BYTES;
    for (uint64_t at = 0; at < FILE_BYTES; at += PIECE_BYTES) {
        int error = files->written ? pread_all(files->descriptors[worker], piece, PIECE_BYTES, at)
                                   : pwrite_all(files->descriptors[worker], piece, PIECE_BYTES, at);
        if (error)
            return fail_errno(error, "cannot %s a file", files->written ? "read" : "write");
    }
    return 0;
}

static double pass_rate(struct files *files) {
    uint64_t start_ns = monotonic_ns();
    if (run_parallel(READERS, write_or_read, files) < 0)
        errx(1, "%s", failure_text());
    files->written = true;
    return rate_since(start_ns, READERS * FILE_BYTES);
}

/* The first read of new pages is slower than later ones, so it is given too. */
static void print_file_rates(const char *folder) {
    struct files files = {.pieces = map_huge(READERS * PIECE_BYTES)};
    for (int i = 0; i < READERS; i++)
        if ((files.descriptors[i] = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)) < 0)
            err(1, "cannot make a file in %s", folder);
    printf("\"tmpfs_write\": %.0f, ", pass_rate(&files));
    double best = pass_rate(&files);
    printf("\"tmpfs_first_read\": %.0f, ", best);
    for (int attempt = 0; attempt < TRIES; attempt++) {
        double rate = pass_rate(&files);
        best = MAX(best, rate);
    }
    printf("\"tmpfs_read\": %.0f", best);
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: limits GIBIBYTES FOLDER");
    uint64_t size = positive_number(argv[1]) * GIB;

    device_open();
    CUdeviceptr data;
    CHECK(cuMemcpyDtoH(&data, blocks_create(1, size).table, sizeof data));
    char *host = map_huge(COPY_BYTES);
    CHECK(cuMemHostRegister(host, COPY_BYTES, 0));

    printf("{\"device_read\": %.0f, ", read_rate(data, size));
    printf("\"to_host\": %.0f, ", copy_rate(data, host, false));
    printf("\"to_device\": %.0f, ", copy_rate(data, host, true));
    print_file_rates(argv[2]);
    puts("}");
    return 0;
}
