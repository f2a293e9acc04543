/* Snapshots that come from elsewhere. */
#include "common/store/import.h"
#include "tests/unit/store/fixture.h"

STORE_SUITE(exchange);

static const struct store_writer_options durable = {.durable = true};

static struct blob chunk_of(const void *bytes, size_t size) {
    return (struct blob){size, hash_of(bytes, size)};
}

Test(exchange, an_import_keeps_its_id_and_time_and_writes_only_what_is_missing) {
    struct memory memory = memory_of(1, 1);
    save(&memory);
    AUTO_FREE void *old = bytes_of(1, CHUNK_SIZE), *new = bytes_of(2, 100);
    struct blob chunks[] = {chunk_of(new, 100), chunk_of(old, CHUNK_SIZE), chunk_of(new, 100)};
    bool missing[COUNT_OF(chunks)];
    struct store_writer *writer = begin(durable);
    OK(store_writer_need_chunks(writer, chunks, COUNT_OF(chunks), missing));
    cr_assert(missing[0] && !missing[1] && !missing[2]);

    struct snapshot_info info = {"00000000000000ab", 5, .kind = SNAPSHOT_GPU, .log = chunks[0]};
    struct pack_writer *packs;
    OK(pack_writer_new(writer, &packs));
    OK(pack_writer_put(packs, chunks[0].root, &(struct packed){new, 100, CODEC_NONE}));
    OK(pack_writer_finish(packs));
    OK(store_writer_import(writer, &info));
    store_writer_free(writer);

    OK(store_find(store, "00000000000000ab", &info));
    cr_assert_eq(info.created_ns, 5);
    cr_assert_lt(info.stored_bytes, CHUNK_SIZE);
    AUTO_SNAPSHOT struct snapshot *snapshot = open_snapshot(&info);
    for (size_t i = 0; i < 2; i++) {
        AUTO_FREE void *bytes = NULL;
        OK(snapshot_load(snapshot, &chunks[i], &bytes));
        cr_assert_arr_eq(bytes, i ? old : new, chunks[i].size);
    }
}

Test(exchange, an_import_replaces_nothing) {
    struct memory memory = memory_of(1, 2);
    struct snapshot_info saved = save(&memory), info = saved;
    struct store_writer *writer = begin(durable);
    FAILS(store_writer_import(writer, &info), OUTCOME_REFUSED, "already");
    COPY_TEXT(info.id, "../escape");
    FAILS(store_writer_import(writer, &info), OUTCOME_USAGE, "not a snapshot's id");
    store_writer_free(writer);
    expect_saved(&saved, &memory);
}

Test(exchange, a_chunk_is_judged_by_its_raw_bytes) {
    static struct encoder encoder;
    static char raw[CHUNK_SIZE] = "mostly zeros";
    struct blob chunk = chunk_of(raw, sizeof raw);
    struct packed coded = {encoder.coded, (uint32_t)codec_encode(&encoder, CODEC_LZ4, raw),
                           CODEC_LZ4};
    cr_assert_eq(packed_is_chunk(&coded, &chunk), 1);
    cr_assert_eq(packed_is_chunk(&(struct packed){raw, sizeof raw, CODEC_NONE}, &chunk), 1);
    cr_assert_eq(packed_is_chunk(&coded, &(struct blob){100, chunk.root}), 0);
    encoder.coded[3] ^= 1;
    raw[3] ^= 1;
    cr_assert_eq(packed_is_chunk(&coded, &chunk), 0);
    cr_assert_eq(packed_is_chunk(&(struct packed){raw, sizeof raw, CODEC_NONE}, &chunk), 0);
    encoder_free(&encoder);
}
