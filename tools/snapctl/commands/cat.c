/* `snapctl cat`: writes out a block of a snapshot's memory. */
#include <inttypes.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/cli/parse_arguments.h"
#include "tools/snapctl/snapshot/open.h"

#define PIECE_SIZE (2 * MIB)

static int find_block(const struct stored *stored, uint64_t address, struct block *ret_block) {
    for (size_t kind = 0; kind < COUNT_OF(block_kinds); kind++) {
        size_t count;
        AUTO_FREE struct block *blocks = log_blocks(&stored->log, block_kinds[kind].type, &count);
        for (size_t i = 0; i < count; i++)
            if (address - blocks[i].address < blocks[i].size) {
                *ret_block = blocks[i];
                return 0;
            }
    }
    return fail(OUTCOME_USAGE,
                "0x%" PRIx64
                " is in no allocation, mapping, global, managed or pinned block; `snapctl show %s` "
                "lists them",
                address, stored->info->id);
}

static void write_hex(const unsigned char *bytes, size_t size) {
    static const char digits[] = "0123456789abcdef";
    for (size_t i = 0; i < size; i++) {
        putchar_unlocked(digits[bytes[i] >> 4]);
        putchar_unlocked(digits[bytes[i] & 15]);
    }
}

static int write_bytes(struct snapshot *snapshot, const struct blob *blob, uint64_t offset,
                       uint64_t size) {
    AUTO_FREE unsigned char *buffer = allocate(PIECE_SIZE, 1);
    for (uint64_t end = offset + size, length; offset < end; offset += length) {
        length = MIN(PIECE_SIZE - offset % PIECE_SIZE, end - offset);
        TRY(snapshot_read(snapshot, blob, offset, buffer, length));
        if (output_is_json())
            write_hex(buffer, length);
        else
            (void)fwrite(buffer, 1, length, stdout);
        TRY(output_flush());
    }
    return 0;
}

int command_cat(const struct arguments *arguments) {
    const char *address_word = arguments->operands[1], *size_word = arguments->operands[2];
    uint64_t address, size = 0;
    if (parse_size(address_word, &address) < 0)
        return fail(OUTCOME_USAGE, "'%s' is not an address; give it in decimal, or after 0x in hex",
                    address_word);
    if (size_word)
        TRY(parse_size(size_word, &size));

    char store[PATH_MAX];
    AUTO_STORED struct stored stored = {0};
    struct block block;
    TRY(arguments_store(arguments, store));
    TRY(stored_open(store, arguments->operands[0], &stored));
    TRY(find_block(&stored, address, &block));

    uint64_t skipped = address - block.address, left = block.size - skipped;
    if (!size_word)
        size = left;
    if (size > left)
        return fail(OUTCOME_USAGE,
                    "the %s at 0x%" PRIx64 " has only %" PRIu64 " bytes from 0x%" PRIx64
                    " on, not %" PRIu64,
                    record_type_name(block.record->type), block.address, left, address, size);

    /* Written by hand, as the bytes may not fit in memory. */
    if (output_is_json())
        printf("{\"id\": \"%s\", \"address\": \"0x%" PRIx64 "\", \"size\": %" PRIu64
               ", \"hex\": \"",
               stored.info->id, address, size);
    TRY(write_bytes(stored.snapshot, block.blob, block.offset + skipped, size));
    if (output_is_json())
        puts("\"}");
    return 0;
}
