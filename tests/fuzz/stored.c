/* What is read from a store. Checksums are put right first, or no change would get past them. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/codec/floats.h"
#include "common/object_log/records.h"
#include "common/store/manifest.h"
#include "tests/fuzz/fuzz.h"
#include "tools/snapctl/remote/chunk_table_format.h"

#define ID "0123456789abcdef"
#define FOOTER_SIZE 48
#define FOOTER_ROWS_AT 16

static struct encoder encoder;
static _Alignas(CODED_ALIGNMENT) unsigned char raw[CHUNK_SIZE], decoded[CHUNK_SIZE];

static void repeat_into_raw(const uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < CHUNK_SIZE; at += size)
        memcpy(raw + at, bytes, MIN(size, CHUNK_SIZE - at));
}

/* Like bf16 weights, and shrunk by every codec. */
static void fill_raw(void) {
    repeat_into_raw((const uint8_t *)"a<b=c<d<e=f<g<", 14);
}

/* Gives the checksum of the bytes from `from` on, with which the file then ends. */
static struct hash write_checked(int fd, const uint8_t *bytes, size_t size, size_t from) {
    size_t end = size - sizeof(struct hash);
    struct hash checksum = hash_of(bytes + from, end - from);
    REQUIRE(ftruncate(fd, (off_t)size) == 0 && pwrite_all(fd, bytes, end, 0) == 0);
    REQUIRE(pwrite_all(fd, &checksum, sizeof checksum, end) == 0);
    return checksum;
}

static void read_rows(const struct pack *pack) {
    CLEANUP(index_free) struct index index = {0};
    REQUIRE(pack_index(pack, 0, &index) == 0);
    for (size_t i = 0; i < pack->count; i++) {
        const struct location *location = index_find(&index, pack->entries[i].hash);
        REQUIRE(location && location->size <= CHUNK_SIZE);
        if (i < 4 && pack_read_chunk(pack, location, decoded) == 0)
            REQUIRE(hash_equal(hash_of(decoded, location->size), location->hash));
    }
    (void)is_accepted(pack_scan(pack, NULL, NULL, NULL));
}

static void fuzz_pack(const uint8_t *bytes, size_t size) {
    static struct store store = {.path = (char *)"fuzzed"};
    static int fd = -1;
    if (fd < 0) {
        store.packs = open("..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        fd =
            openat(store.packs, file_name(1, PACK_SUFFIX).text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    }
    struct pack_ref ref = {.id = 1, .size = (uint32_t)size};
    if (size >= FOOTER_SIZE)
        memcpy(&ref.chunk_count, bytes + size - FOOTER_SIZE + FOOTER_ROWS_AT,
               sizeof ref.chunk_count);
    if (!pack_ref_is_sound(&ref))
        return;
    size_t table_at = size - FOOTER_SIZE - ref.chunk_count * sizeof(struct pack_entry);
    ref.checksum = write_checked(fd, bytes, size, table_at);
    AUTO_PACK struct pack pack = PACK_CLOSED;
    if (pack_load(&pack, &store, &ref) == 0)
        read_rows(&pack);
}

static void seed_pack(void) {
    fill_raw();
    for (enum codec codec = CODEC_LZ4; codec < CODEC_END; codec++) {
        AUTO_CLOSE int fd = memfd_create("pack", MFD_CLOEXEC);
        uint32_t size = (uint32_t)codec_encode(&encoder, codec, raw);
        const struct pack_entry rows[] = {{hash_of(raw, CHUNK_SIZE), 0, size, CHUNK_SIZE, codec},
                                          {hash_of("short", 5), size, 5, 5, CODEC_NONE}};
        REQUIRE(pwrite_all(fd, encoder.coded, size, 0) == 0 &&
                pwrite_all(fd, "short", 5, size) == 0);
        REQUIRE(pack_seal(fd, 1, size + 5, rows, COUNT_OF(rows), &(struct pack_ref){0}) == 0);
        add_file_as_seed(fd);
    }
}

static void fuzz_snapshot(const uint8_t *bytes, size_t size) {
    if (size < sizeof(struct hash))
        return;
    AUTO_CLOSE int fd = memfd_create("snapshot", MFD_CLOEXEC);
    (void)write_checked(fd, bytes, size, 0);
    AUTO_MANIFEST struct manifest manifest = {0};
    if (!is_accepted(manifest_read(fd, ID, &manifest)))
        return;
    const struct snapshot_info *info = &manifest.info;
    REQUIRE(memchr(info->tag, 0, sizeof info->tag) &&
            memchr(info->command, 0, sizeof info->command));
    REQUIRE(memchr(info->reasons, 0, sizeof info->reasons));
    REQUIRE(info->for_suspend + info->for_dump + info->partial + manifest.durable <= 4);
    for (size_t i = 0; i < manifest.pack_count; i++)
        REQUIRE(pack_ref_is_sound(&manifest.packs[i]));
}

static void seed_snapshot(void) {
    AUTO_CLOSE int fd = memfd_create("snapshot", MFD_CLOEXEC);
    struct manifest manifest = {
        .info = {.id = ID, .kind = SNAPSHOT_GPU, .tag = "warm", .command = "serve", .log.size = 9},
        .durable = true,
        .packs = &(struct pack_ref){.id = 1, .size = 4096, .chunk_count = 1},
        .pack_count = 1,
    };
    REQUIRE(manifest_write(&manifest, fd) == 0);
    add_file_as_seed(fd);
}

static void fuzz_log(const uint8_t *bytes, size_t size) {
    CLEANUP(log_free) struct log log = {0};
    CLEANUP(log_free) struct log again = {0};
    if (!is_accepted(log_parse(bytes, size, &log)))
        return;
    struct log_writer writer = {0};
    for (size_t i = 0; i < log.count; i++) {
        REQUIRE(log.records[i].owner <= i && log.records[i].source <= i);
        REQUIRE(log_append(&writer, &log.records[i]) == 0);
    }
    REQUIRE(log_parse(writer.bytes, writer.size, &again) == 0 && again.count == log.count);
    free(writer.bytes);
}

static void seed_log(void) {
    const struct record records[] = {
        {.type = RECORD_CONTEXT, .handle = 1},
        {.type = RECORD_MODULE, .handle = 2, .owner = 1, .content.size = 100},
        {.type = RECORD_FUNCTION, .handle = 3, .owner = 2, .name = (char *)"mix"},
        {.type = RECORD_REGION, .handle = MIB, .memory.size = MIB, .content.size = MIB},
        {.type = RECORD_ALLOCATION, .handle = MIB, .owner = 1, .source = 4, .memory.size = 9},
        {.type = RECORD_PHYSICAL, .handle = MIB, .source = 4, .memory.size = MIB},
        {.type = RECORD_MAPPING, .handle = GIB, .source = 6, .mapping.size = MIB},
    };
    struct log_writer writer = {0};
    for (size_t i = 0; i < COUNT_OF(records); i++)
        REQUIRE(log_append(&writer, &records[i]) == 0);
    add_seed(writer.bytes, writer.size);
    free(writer.bytes);
}

/* The first byte chooses the codec. The rest is decoded as it is, and then coded and decoded. */
static void fuzz_codec(const uint8_t *bytes, size_t size) {
    if (size < 2 || --size > CODED_SIZE_MAX)
        return;
    enum codec codec = CODEC_LZ4 + *bytes++ % (CODEC_END - CODEC_LZ4);
    AUTO_FREE void *coded = malloc(size);
    REQUIRE(coded);
    REQUIRE(is_accepted(
        codec_decode(&(struct packed){memcpy(coded, bytes, size), size, codec}, decoded)));

    repeat_into_raw(bytes, size);
    struct packed chunk = {encoder.coded, (uint32_t)codec_encode(&encoder, codec, raw), codec};
    if (chunk.size)
        REQUIRE(codec_decode(&chunk, decoded) == 0 && memcmp(decoded, raw, CHUNK_SIZE) == 0);
}

static void seed_codec(void) {
    static uint8_t seed[1 + CODED_SIZE_MAX];
    for (enum codec codec = CODEC_LZ4; codec < CODEC_END; codec++) {
        fill_raw();
        size_t size = codec_encode(&encoder, codec, raw);
        seed[0] = codec - CODEC_LZ4;
        memcpy(seed + 1, encoder.coded, size);
        add_seed(seed, 1 + size);
    }
}

static void fuzz_rows(const uint8_t *bytes, size_t size) {
    AUTO_FREE struct row *rows = malloc(size);
    REQUIRE(rows);
    memcpy(rows, bytes, size);
    if (size >= sizeof(struct hash)) {
        struct hash checksum = hash_of(bytes, size - sizeof checksum);
        memcpy((char *)rows + size - sizeof checksum, &checksum, sizeof checksum);
    }
    if (!is_accepted(row_file_check(rows, size, 1)))
        return;
    for (const struct row *row = rows; row < rows + size / sizeof *rows; row++)
        REQUIRE(row_stored_size(row) <= CHUNK_SIZE && row->offset <= row->pack_size &&
                row_stored_size(row) <= row->pack_size - row->offset && row->codec < CODEC_END);
}

static void seed_rows(void) {
    const struct row rows[] = {{.pack_size = MIB, .raw_size = 9},
                               {.pack_size = MIB, .offset = 16, CHUNK_SIZE, 100, CODEC_LZ4}};
    row_file_fill(raw, rows, COUNT_OF(rows), 1);
    add_seed(raw, row_file_size(COUNT_OF(rows)));
}

const struct target store_targets[] = {
    {"pack", fuzz_pack, seed_pack}, {"snapshot", fuzz_snapshot, seed_snapshot},
    {"log", fuzz_log, seed_log},    {"codec", fuzz_codec, seed_codec},
    {"rows", fuzz_rows, seed_rows}, {0},
};
