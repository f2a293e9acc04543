#include "common/store/compress.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define PROBE_BYTES (16 * MIB)
#define PROBE_MARGIN                                                                               \
    2 /* a disk reads faster than it writes, and a close call must favour no codec */
#define SAMPLE_PERIOD 32 /* chunks */

struct compressor {
    struct encoder encoder;
    unsigned turn;
    enum codec choice;
    double costs_ns[CODEC_ZSTD + 1]; /* of the recent samples */
};

bool compress_is_possible(const struct compress_policy *policy) {
    if (policy->requested == CODEC_AUTO)
        return policy->awaits_disk && !file_is_in_memory(policy->store->root);
    return policy->requested == CODEC_LZ4 || policy->requested == CODEC_ZSTD;
}

void compressor_free(struct compressor *compressor) {
    if (compressor)
        encoder_free(&compressor->encoder);
    free(compressor);
}

/* How long the disk takes over the bytes; 0 if that cannot be found out. */
static uint64_t time_write(const struct store *store, const void *bytes) {
    uint64_t id;
    AUTO_FILE int fd = file_create(store->packs, PACK_SUFFIX, &id);
    if (fd < 0)
        return 0;
    (void)unlinkat(store->packs, file_name(id, PACK_SUFFIX).text, 0);
    bool is_direct = fcntl(fd, F_SETFL, O_DIRECT) == 0;
    uint64_t start_ns = monotonic_ns();
    bool failed = file_write(fd, bytes, PROBE_BYTES, 0) || (!is_direct && file_sync(fd));
    return failed ? 0 : monotonic_ns() - start_ns;
}

static double measure(const struct store *store) {
    void *bytes =
        mmap(NULL, PROBE_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (bytes == MAP_FAILED)
        return 0;
    uint64_t duration_ns = time_write(store, bytes);
    (void)munmap(bytes, PROBE_BYTES);
    unsigned threads = worker_count(UINT_MAX); /* which share the disk */
    return (double)duration_ns * threads / PROBE_BYTES / PROBE_MARGIN;
}

static double medium_cost(struct compress_policy *policy) {
    LOCK_SCOPE(&policy->lock);
    if (!policy->is_measured && compress_is_possible(policy))
        policy->ns_per_byte = measure(policy->store);
    policy->is_measured = true;
    return policy->ns_per_byte;
}

static enum codec sample(struct compressor *compressor, const void *raw, double ns_per_byte) {
    enum codec best = CODEC_NONE;
    for (enum codec codec = CODEC_NONE; codec <= CODEC_ZSTD && ns_per_byte > 0; codec++) {
        uint64_t start_ns = monotonic_ns();
        size_t size = codec_encode(&compressor->encoder, codec, raw);
        double *cost_ns = &compressor->costs_ns[codec];
        *cost_ns = *cost_ns / 2 + (double)(monotonic_ns() - start_ns) +
                   (double)(size ? size : CHUNK_SIZE) * ns_per_byte;
        best = *cost_ns < compressor->costs_ns[best] ? codec : best;
    }
    return best;
}

void compress_chunk(struct compress_policy *policy, struct compressor **compressor,
                    struct packed *chunk) {
    if (chunk->size != CHUNK_SIZE || policy->requested == CODEC_NONE ||
        policy->requested == CODEC_FLOATS)
        return;
    /* A small snapshot could not win the probe's time back. */
    if (policy->requested == CODEC_AUTO &&
        (!policy->awaits_disk || policy->seen_chunks++ < 2 * PROBE_BYTES / CHUNK_SIZE))
        return;
    if (!*compressor && !(*compressor = calloc(1, sizeof **compressor)))
        return;

    struct compressor *own = *compressor;
    if (policy->requested != CODEC_AUTO)
        own->choice = policy->requested;
    else if (own->turn++ % SAMPLE_PERIOD == 0)
        own->choice = sample(own, chunk->bytes, medium_cost(policy));
    size_t size = codec_encode(&own->encoder, own->choice, chunk->bytes);
    if (size)
        *chunk = (struct packed){own->encoder.coded, (uint32_t)size, own->choice};
}
