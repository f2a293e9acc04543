/* Files put together byte by byte from docs/reference/formats.md. They must open for ever. */
#include <fcntl.h>

#include "tests/unit/store/fixture.h"

STORE_SUITE(format);

#define ID "00000000000000a1"

struct bytes {
    unsigned char data[512];
    size_t size;
};

static void put(struct bytes *bytes, uint64_t value, size_t width) {
    for (size_t i = 0; i < width; i++)
        bytes->data[bytes->size++] = (unsigned char)(value >> 8 * i);
}

static void put_text(struct bytes *bytes, const char *text) {
    for (; *text; text++)
        put(bytes, (uint64_t)*text, 1);
}

static void put_hash(struct bytes *bytes, struct hash hash) {
    put(bytes, hash.low, 8);
    put(bytes, hash.high, 8);
}

static void put_field(struct bytes *bytes, unsigned tag, unsigned flags, size_t size) {
    put(bytes, tag, 2);
    put(bytes, flags, 2);
    put(bytes, size, 4);
}

/* Departures from a plain snapshot whose log is "hello". */
struct variant {
    unsigned codec, offset, newer_pack, newer_file, newer_kind, extra_flags, extra_size;
};

static struct hash write_pack(struct variant variant) {
    struct bytes pack = {0};
    put_text(&pack, "hello");
    put_hash(&pack, hash_of("hello", 5));
    put(&pack, variant.offset, 4);
    put(&pack, 5, 4);
    put(&pack, 5, 4);
    put(&pack, variant.codec, 4);
    put(&pack, 0xb2, 8);
    put(&pack, 1000, 8);
    put(&pack, 1, 4);
    put(&pack, 1 + variant.newer_pack, 4);
    put_text(&pack, "GSNPPACK");
    struct hash checksum = hash_of(pack.data + 5, pack.size - 5);
    put_hash(&pack, checksum);
    write_file(STORE "/packs/00000000000000b2.pack", pack.data, pack.size);
    return checksum;
}

static void put_details(struct bytes *file) {
    const struct {
        unsigned tag, width;
    } numbers[] = {{3, 8}, {9, 4}, {10, 4}, {11, 8}, {12, 8}, {13, 8}};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        put_field(file, numbers[i].tag, 0, numbers[i].width);
        put(file, numbers[i].tag, numbers[i].width);
    }
    put_field(file, 8, 0, 1);
    put(file, 1, 1);
    const char *const texts[] = {"tag", "command", "device", "reasons"};
    for (unsigned i = 0; i < COUNT_OF(texts); i++) {
        put_field(file, 14 + i, 0, strlen(texts[i]));
        put_text(file, texts[i]);
    }
}

static void write_snapshot(struct variant variant) {
    struct bytes file = {0};
    put_text(&file, "GSNPSNAP");
    put(&file, 1 + variant.newer_file, 4);
    put(&file, 0, 4);
    put_field(&file, 1, 0, 40);
    put(&file, 0xb2, 8);
    put(&file, 2000, 8);
    put(&file, 5 + 32 + 48, 4);
    put(&file, 1, 4);
    put_hash(&file, write_pack(variant));
    put_field(&file, 2, 0, 16);
    put_text(&file, ID);
    put_field(&file, 4, 0, 4);
    put(&file, 2 + variant.newer_kind, 4);
    put_field(&file, 5, 0, 24);
    put(&file, 5, 8);
    put_hash(&file, hash_of("hello", 5));
    put_details(&file);
    put_field(&file, 999, variant.extra_flags, variant.extra_size);
    put_hash(&file, hash_of(file.data, file.size));
    write_file(STORE "/snapshots/" ID ".snapshot", file.data, file.size);
}

Test(format, version_1_opens_and_an_unknown_field_is_skipped) {
    write_snapshot((struct variant){0});
    AUTO_SNAPSHOT struct snapshot *snapshot = NULL;
    OK(snapshot_open(store, ID, &snapshot));
    const struct snapshot_info *info = snapshot_info(snapshot);
    expect_blob(snapshot, &info->log, "hello", 5);
    cr_assert(info->kind == SNAPSHOT_PROCESS && info->for_suspend && info->created_ns == 3);
    cr_assert(info->pid == 9 && info->driver_version == 10 && info->device_bytes == 11);
    cr_assert(info->changed_bytes == 12 && info->stored_bytes == 13);
    cr_assert_str_eq(info->tag, "tag");
    cr_assert_str_eq(info->command, "command");
    cr_assert_str_eq(info->device_name, "device");
    cr_assert_str_eq(info->reasons, "reasons");

    struct blob wrong_size = {4, info->log.root};
    FAILS(snapshot_load(snapshot, &wrong_size, &(void *){0}), OUTCOME_DAMAGED, "none of its packs");
}

static int open_variant(struct variant variant) {
    write_snapshot(variant);
    AUTO_SNAPSHOT struct snapshot *snapshot = NULL;
    return snapshot_open(store, ID, &snapshot);
}

Test(format, what_is_newer_is_refused_by_name) {
    FAILS(open_variant((struct variant){.codec = 4}), OUTCOME_REFUSED, "codec");
    FAILS(open_variant((struct variant){.newer_pack = 1}), OUTCOME_REFUSED, "newer gpusnap");
    FAILS(open_variant((struct variant){.newer_file = 1}), OUTCOME_REFUSED, "format 2");
    FAILS(open_variant((struct variant){.newer_kind = 1}), OUTCOME_REFUSED, "kind 3");
    FAILS(open_variant((struct variant){.extra_flags = 1}), OUTCOME_REFUSED, "field 999");
    OK(store_gc(store));
    cr_assert_eq(on_disk().files, 2);
}

Test(format, bounds_are_checked_even_under_a_good_checksum) {
    FAILS(open_variant((struct variant){.offset = 1}), OUTCOME_DAMAGED, "malformed");
    FAILS(open_variant((struct variant){.offset = UINT32_MAX}), OUTCOME_DAMAGED, "malformed");
    FAILS(open_variant((struct variant){.extra_size = 1}), OUTCOME_DAMAGED, "malformed");
    FAILS(open_variant((struct variant){.extra_size = UINT32_MAX}), OUTCOME_DAMAGED, "malformed");
}

Test(format, full_sized_chunks_are_aligned) {
    AUTO_FREE void *chunk = bytes_of(1, CHUNK_SIZE);
    struct store_writer *writer = begin((struct store_writer_options){0});
    struct blob blob;
    OK(store_writer_add_bytes(writer, "hello", 5, &blob));
    OK(store_writer_add_bytes(writer, chunk, CHUNK_SIZE, &blob));
    finish(writer, blob);

    AUTO_CLOSE int fd = open(largest_pack().text, O_RDONLY | O_CLOEXEC);
    AUTO_FREE void *stored = bytes_of(0, CHUNK_SIZE);
    OK(pread_all(fd, stored, CHUNK_SIZE, 4096));
    cr_assert_eq(memcmp(stored, chunk, CHUNK_SIZE), 0);
}
