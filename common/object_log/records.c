#include "common/object_log/records.h"

#include "common/base/failure.h"
#include "common/base/util.h"

#define NUMBERS_PER_RECORD (6 + RECORD_WORDS)
#define NUMBER_SIZE_MAX 10
#define ANY_MODULE (RECORD_BIT(MODULE) | RECORD_BIT(LIBRARY_MODULE))

static const struct shape {
    const char *name;
    unsigned owners, sources;
    bool named;
} shapes[RECORD_TYPE_END] = {
    [RECORD_ARENA] = {"arena", 0, 0, false},
    [RECORD_CONTEXT] = {"context", 0, 0, false},
    [RECORD_LIMIT] = {"limit", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_MODULE] = {"module", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_LIBRARY] = {"library", 0, 0, false},
    [RECORD_LIBRARY_MODULE] = {"library module", RECORD_BIT(CONTEXT), RECORD_BIT(LIBRARY), false},
    [RECORD_KERNEL] = {"kernel", RECORD_BIT(LIBRARY), 0, true},
    [RECORD_FUNCTION] = {"function", ANY_MODULE, 0, true},
    [RECORD_KERNEL_FUNCTION] = {"kernel function", RECORD_BIT(CONTEXT), RECORD_BIT(KERNEL), false},
    [RECORD_ATTRIBUTE] = {"attribute",
                          RECORD_BIT(FUNCTION) | RECORD_BIT(KERNEL_FUNCTION) | RECORD_BIT(KERNEL),
                          0, false},
    [RECORD_GLOBAL] = {"global", ANY_MODULE, 0, true},
    [RECORD_STREAM] = {"stream", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_STREAM_ATTRIBUTE] = {"stream attribute", RECORD_BIT(STREAM), 0, false},
    [RECORD_EVENT] = {"event", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_REGION] = {"region", 0, 0, false},
    [RECORD_ALLOCATION] = {"allocation", RECORD_BIT(CONTEXT) | RECORD_BIT(POOL), RECORD_BIT(REGION),
                           false},
    [RECORD_PINNED] = {"pinned block", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_REGISTERED] = {"registered block", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_RESERVATION] = {"reservation", 0, 0, false},
    [RECORD_PHYSICAL] = {"memory handle", 0, RECORD_BIT(REGION), false},
    [RECORD_MAPPING] = {"mapping", 0, RECORD_BIT(PHYSICAL), false},
    [RECORD_POOL] = {"pool", 0, 0, false},
    [RECORD_GRAPH] = {"graph", 0, 0, false},
    [RECORD_GRAPH_EXEC] = {"instantiated graph", RECORD_BIT(CONTEXT), 0, false},
    [RECORD_MANAGED] = {"managed block", 0, 0, false},
    [RECORD_ARRAY] = {"array", 0, 0, false},
    [RECORD_PEER] = {"peer link", RECORD_BIT(CONTEXT), RECORD_BIT(CONTEXT), false},
};

const char *record_type_name(enum record_type type) {
    return shapes[type].name;
}

int records_compare_ranges(const void *a, const void *b) {
    const struct record *first = a, *second = b;
    return (first->handle >= second->handle + second->memory.size) -
           (second->handle >= first->handle + first->memory.size);
}

static void put_number(struct log_writer *writer, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        writer->bytes[writer->size++] = (unsigned char)(value | 0x80);
    writer->bytes[writer->size++] = (unsigned char)value;
}

static void put_bytes(struct log_writer *writer, const void *bytes, size_t size) {
    memcpy(writer->bytes + writer->size, bytes, size);
    writer->size += size;
}

int log_append(struct log_writer *writer, const struct record *record) {
    size_t name_length = record->name ? strlen(record->name) : 0;
    size_t most = writer->size + (size_t)NUMBERS_PER_RECORD * NUMBER_SIZE_MAX +
                  sizeof(struct hash) + name_length;
    if (name_length > RECORD_NAME_MAX || most > LOG_SIZE_MAX)
        return fail(OUTCOME_REFUSED, "the object log is over its limit of %s, or a name over %s",
                    size_text(LOG_SIZE_MAX).text, size_text(RECORD_NAME_MAX).text);
    TRY(array_reserve(&writer->bytes, &writer->capacity, most, 1));

    put_number(writer, record->type);
    put_number(writer, record->handle);
    put_number(writer, record->owner);
    put_number(writer, record->source);
    for (size_t i = 0; i < RECORD_WORDS; i++)
        put_number(writer, record->words[i]);
    put_number(writer, record->content.size);
    put_number(writer, name_length);
    if (record->content.size)
        put_bytes(writer, &record->content.root, sizeof record->content.root);
    if (name_length)
        put_bytes(writer, record->name, name_length);
    return 0;
}

struct cursor {
    const unsigned char *next;
    size_t left;
    bool overrun;
};

static const void *take_bytes(struct cursor *cursor, uint64_t size) {
    if (size > cursor->left) {
        cursor->overrun = true;
        return NULL;
    }
    cursor->next += size;
    cursor->left -= size;
    return cursor->next - size;
}

static uint64_t take_number(struct cursor *cursor) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        const unsigned char *byte = take_bytes(cursor, 1);
        if (!byte)
            break;
        value |= (uint64_t)(*byte & 0x7f) << shift;
        if (*byte < 0x80)
            return value;
    }
    cursor->overrun = true;
    return 0;
}

static bool link_fits(const struct log *earlier, uint64_t number, unsigned types) {
    if (number == 0 || number > earlier->count)
        return number == 0 && types == 0;
    return types & 1U << earlier->records[number - 1].type;
}

static bool sizes_fit(const struct log *earlier, const struct record *record) {
    switch (record->type) {
    case RECORD_MAPPING: {
        uint64_t whole = earlier->records[record->source - 1].memory.size;
        return record->mapping.offset < whole && record->mapping.size > 0 &&
               record->mapping.size <= whole - record->mapping.offset;
    }
    case RECORD_PHYSICAL:
    case RECORD_ALLOCATION: {
        const struct record *region = &earlier->records[record->source - 1];
        uint64_t offset = record->handle - region->handle;
        return offset < region->content.size && record->memory.size > 0 &&
               record->memory.size <= region->content.size - offset;
    }
    case RECORD_REGION:
        return record->content.size <= record->memory.size &&
               record->content.size % CHUNK_SIZE == 0;
    case RECORD_MANAGED:
    case RECORD_ARRAY:
        return record->driver_block.size <= record->content.size;
    case RECORD_PINNED:
        return record->content.size == record->memory.size;
    case RECORD_GLOBAL:
        return record->content.size == record->global.size;
    default:
        return true;
    }
}

static int take_record(struct cursor *cursor, const struct log *earlier, struct record *record) {
    uint64_t type = take_number(cursor);
    if (type >= RECORD_TYPE_END)
        return fail(OUTCOME_REFUSED, "the log has a kind of object (%llu) from a newer gpusnap",
                    (unsigned long long)type);
    *record = (struct record){.type = (enum record_type)type};
    record->handle = take_number(cursor);
    record->owner = take_number(cursor);
    record->source = take_number(cursor);
    for (size_t i = 0; i < RECORD_WORDS; i++)
        record->words[i] = take_number(cursor);
    record->content.size = take_number(cursor);
    uint64_t name_length = take_number(cursor);
    const void *root = record->content.size ? take_bytes(cursor, sizeof(struct hash)) : NULL;
    const char *name = take_bytes(cursor, name_length);

    const struct shape *shape = &shapes[type];
    if (cursor->overrun || !shape->name || (shape->named && !name_length) ||
        (name_length && memchr(name, 0, name_length)) ||
        !link_fits(earlier, record->owner, shape->owners) ||
        !link_fits(earlier, record->source, shape->sources) || !sizes_fit(earlier, record))
        return fail(OUTCOME_DAMAGED, "record %zu of the object log is malformed",
                    earlier->count + 1);

    if (root)
        memcpy(&record->content.root, root, sizeof record->content.root);
    if (name_length)
        record->name = strndup(name, name_length);
    return name_length && !record->name ? fail_memory() : 0;
}

int log_parse(const void *bytes, size_t size, struct log *ret_log) {
    CLEANUP(log_free) struct log log = {0};
    size_t capacity = 0;
    for (struct cursor cursor = {.next = bytes, .left = size}; cursor.left; log.count++) {
        TRY(array_reserve(&log.records, &capacity, log.count + 1, sizeof *log.records));
        TRY(take_record(&cursor, &log, &log.records[log.count]));
    }
    *ret_log = log;
    log = (struct log){0};
    return 0;
}

int log_read(struct snapshot *snapshot, struct log *ret_log) {
    return log_read_blob(snapshot, &snapshot_info(snapshot)->log, ret_log);
}

int log_read_blob(struct snapshot *snapshot, const struct blob *blob, struct log *ret_log) {
    if (blob->size > LOG_SIZE_MAX)
        return fail(OUTCOME_DAMAGED, "the object log is over %s", size_text(LOG_SIZE_MAX).text);
    AUTO_FREE void *bytes = NULL;
    TRY(snapshot_load(snapshot, blob, &bytes));
    return log_parse(bytes, blob->size, ret_log);
}

void log_free(struct log *log) {
    for (size_t i = 0; i < log->count; i++)
        free(log->records[i].name);
    free(log->records);
    *log = (struct log){0};
}
