#include "tests/driver/twins.h"

#include <xxhash.h>

#include "common/base/chunk.h"
#include "common/codec/floats.h"
#include "common/gpu/kernel_arguments.h"
#include "tests/driver/memory.h"
#include "tests/programs/kernels.h"

#define TWIN(name) static CUresult name(const struct launch *launch, struct context *context)
#define PIECE_WORDS (CHUNK_SIZE / sizeof(uint32_t))

/* Where the parameters of the kernels that write an array are. */
enum {
    DATA,
    COUNT,
    VALUE,
    MILLISECONDS
};

const char *const twin_global_names[TWIN_GLOBAL_COUNT] = {
    [GLOBAL_COUNTER] = "counter",
    [GLOBAL_HIDDEN] = "hidden_counter",
    [GLOBAL_POINTER] = "counter_pointer",
    [GLOBAL_CONSTANT] = "constant_value",
};

#define LOAD(address, variable) CHECK(device_read(context, address, &(variable), sizeof(variable)))
#define STORE(address, variable) device_write(context, address, &(variable), sizeof(variable))

TWIN(nop) {
    (void)launch, (void)context;
    return CUDA_SUCCESS;
}

enum rewrite {
    REWRITE_FILL,
    REWRITE_MIX,
    REWRITE_SET
};

static CUresult rewrite(const struct launch *launch, struct context *context, enum rewrite how) {
    uint32_t words[PIECE_WORDS], value = (uint32_t)launch->parameters[VALUE];
    uint64_t count = launch->parameters[COUNT];
    for (uint64_t first = 0; first < count && !context->error; first += PIECE_WORDS) {
        uint64_t address = launch->parameters[DATA] + first * sizeof *words;
        size_t piece = MIN(count - first, PIECE_WORDS);
        if (how == REWRITE_MIX) {
            CHECK(device_read(context, address, words, piece * sizeof *words));
            for (size_t i = 0; i < piece; i++)
                words[i] = mixed_word(words[i], first + i, value);
        } else {
            for (size_t i = 0; i < piece; i++)
                words[i] = how == REWRITE_FILL ? filled_word(first + i, value) : value;
        }
        CHECK(device_write(context, address, words, piece * sizeof *words));
    }
    return CUDA_SUCCESS;
}

TWIN(fill) {
    return rewrite(launch, context, REWRITE_FILL);
}

TWIN(mix) {
    return rewrite(launch, context, REWRITE_MIX);
}

/* Sleeps a little, unless the time is up or the context is ending. */
static bool keep_waiting(const struct context *context, uint64_t start_ns, uint64_t limit_ms) {
    if (context->error || monotonic_ns() - start_ns >= limit_ms * NS_PER_MS)
        return false;
    sleep_ns(NS_PER_MS);
    return true;
}

TWIN(slow_fill) {
    for (uint64_t start = monotonic_ns();
         keep_waiting(context, start, launch->parameters[MILLISECONDS]);)
        continue;
    return rewrite(launch, context, REWRITE_SET);
}

TWIN(spin) {
    uint64_t start = monotonic_ns();
    int flag;
    do
        CHECK(device_poll(context, launch->parameters[0], &flag));
    while (!flag && keep_waiting(context, start, SPIN_LIMIT_MS));
    return CUDA_SUCCESS;
}

static CUresult add(struct context *context, uint64_t address, uint64_t amount, uint32_t *ret_sum) {
    static pthread_mutex_t atomic_lock = PTHREAD_MUTEX_INITIALIZER;
    LOCK_SCOPE(&atomic_lock);
    LOAD(address, *ret_sum);
    *ret_sum += (uint32_t)amount;
    return STORE(address, *ret_sum);
}

static CUresult count_at(const struct launch *launch, struct context *context, uint64_t address) {
    uint32_t sum;
    CHECK(add(context, address, 1, &sum));
    return STORE(launch->parameters[0], sum);
}

TWIN(count_up) {
    return count_at(launch, context, launch->globals[GLOBAL_COUNTER]);
}

TWIN(count_hidden) {
    return count_at(launch, context, launch->globals[GLOBAL_HIDDEN]);
}

TWIN(count_through_pointer) {
    uint64_t pointer;
    LOAD(launch->globals[GLOBAL_POINTER], pointer);
    return count_at(launch, context, pointer);
}

TWIN(leak_address) {
    return STORE(launch->parameters[0], launch->globals[GLOBAL_COUNTER]);
}

TWIN(add_to) {
    uint32_t sum;
    return add(context, launch->parameters[0], launch->parameters[1], &sum);
}

TWIN(add_through) {
    uint64_t pointer;
    uint32_t sum;
    LOAD(launch->parameters[0], pointer);
    return add(context, pointer, launch->parameters[1], &sum);
}

TWIN(read_constant) {
    return device_copy(context, launch->parameters[0], launch->globals[GLOBAL_CONSTANT],
                       sizeof(uint32_t));
}

TWIN(use_shared) {
    uint32_t one = 1;
    return STORE(launch->parameters[0], one);
}

TWIN(use_heap) {
    LOCK_SCOPE(&driver_lock);
    struct region *region;
    uint64_t address = memory_allocate(context, REGION_GLOBAL, 64, &region) ? 0 : region->start;
    return STORE(launch->parameters[0], address);
}

static int compare_to_range(const void *word, const void *item) {
    const struct watched_range *range = item;
    uint64_t address = *(const uint64_t *)word;
    return (address > range->end) - (address < range->start);
}

/* Returns the index of a word that holds a watched address, or -1. */
static long find_watched(const uint64_t *words, const struct watched_range *ranges,
                         struct hash_job job) {
    for (size_t i = 0; job.watched_count && i < CHUNK_SIZE / sizeof *words; i++)
        if (words[i] >> 32 >= job.top_low && words[i] >> 32 <= job.top_high &&
            bsearch(&words[i], ranges, job.watched_count, sizeof *ranges, compare_to_range))
            return (long)i;
    return -1;
}

TWIN(gpusnap_hash) {
    struct hash_job job;
    _Static_assert(sizeof job <= sizeof launch->parameters, "the parameters hold a whole job");
    memcpy(&job, launch->parameters, sizeof job);
    AUTO_FREE struct watched_range *ranges = allocate(job.watched_count * sizeof *ranges);
    CHECK(device_read(context, job.watched, ranges, job.watched_count * sizeof *ranges));

    for (uint64_t i = 0; i < job.count && !context->error; i++) {
        uint64_t chunk, words[CHUNK_SIZE / sizeof(uint64_t)];
        LOAD(job.chunks + i * sizeof chunk, chunk);
        REQUIRE(chunk % 16 == 0, MISALIGNED_ADDRESS);
        LOAD(chunk, words);
        XXH128_hash_t digest = XXH3_128bits(words, sizeof words);
        struct hash hash = {digest.low64, digest.high64};
        CHECK(STORE(job.hashes + i * sizeof hash, hash));

        long index = find_watched(words, ranges, job);
        uint64_t sighting = chunk + (uint64_t)index * sizeof *words;
        if (index >= 0)
            CHECK(STORE(job.sighting, sighting));
    }
    return CUDA_SUCCESS;
}

TWIN(gpusnap_copy) {
    for (uint64_t i = 0; i < launch->parameters[COUNT] && !context->error; i++) {
        struct copy_job job;
        LOAD(launch->parameters[DATA] + i * sizeof job, job);
        CHECK(job.from ? device_copy(context, job.to, job.from, job.size)
                       : device_write(context, job.to, NULL, job.size));
    }
    return CUDA_SUCCESS;
}

TWIN(gpusnap_encode_floats) {
    for (uint64_t i = 0; i < launch->blocks && !context->error; i++) {
        struct floats_job job;
        struct floats_group raw[FLOATS_GROUPS], coded[FLOATS_GROUPS];
        LOAD(launch->parameters[0] + i * sizeof job, job);
        REQUIRE((job.raw | job.coded) % FLOATS_ALIGNMENT == 0, MISALIGNED_ADDRESS);
        LOAD(job.raw, raw);
        size_t size = job.size == CHUNK_SIZE ? 0 : floats_encode(raw, coded);
        job.size = size && size >= job.size ? size : CHUNK_SIZE;
        CHECK(device_write(context, job.coded, job.size == size ? coded : raw, job.size));
        CHECK(STORE(launch->parameters[0] + i * sizeof job, job));
    }
    return CUDA_SUCCESS;
}

TWIN(gpusnap_decode_floats) {
    for (uint64_t i = 0; i < launch->blocks && !context->error; i++) {
        struct floats_job job;
        struct floats_group raw[FLOATS_GROUPS], coded[FLOATS_GROUPS];
        LOAD(launch->parameters[0] + i * sizeof job, job);
        REQUIRE((job.raw | job.coded) % FLOATS_ALIGNMENT == 0, MISALIGNED_ADDRESS);
        if (job.size == CHUNK_SIZE) {
            CHECK(device_copy(context, job.raw, job.coded, CHUNK_SIZE));
        } else if (floats_size_is_sound(job.size)) {
            CHECK(device_read(context, job.coded, coded, job.size));
            (void)floats_decode(coded, job.size, raw);
            CHECK(STORE(job.raw, raw));
        }
    }
    return CUDA_SUCCESS;
}

twin_function *twin_named(const char *name) {
    static const struct {
        const char *name;
        twin_function *function;
    } twins[] = {
        {"add_through", add_through},
        {"add_to", add_to},
        {"count_hidden", count_hidden},
        {"count_through_pointer", count_through_pointer},
        {"count_up", count_up},
        {"fill", fill},
        {"gpusnap_copy", gpusnap_copy},
        {"gpusnap_decode_floats", gpusnap_decode_floats},
        {"gpusnap_encode_floats", gpusnap_encode_floats},
        {"gpusnap_hash", gpusnap_hash},
        {"leak_address", leak_address},
        {"mix", mix},
        {"nop", nop},
        {"read_constant", read_constant},
        {"slow_fill", slow_fill},
        {"spin", spin},
        {"use_heap", use_heap},
        {"use_shared", use_shared},
    };
    for (size_t i = 0; i < COUNT_OF(twins); i++)
        if (strcmp(name, twins[i].name) == 0)
            return twins[i].function;
    return NULL;
}
