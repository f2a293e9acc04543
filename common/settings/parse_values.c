#include "common/settings/parse_values.h"

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/settings/string_span.h"
#include "common/store/tag.h"

#define ARENA_STEP (2 * MIB)
#define ADDRESS_SPACE_END ((uint64_t)1 << 47)
#define DURATION_MAX_MS (UINT64_MAX / NS_PER_MS / 4) /* so that it can be added to a clock */

struct unit {
    const char *name;
    uint64_t scale;
};

struct choice {
    const char *name;
    unsigned value;
};

/* Reads a decimal number and its unit, and rounds up to a whole number of the smallest unit. */
static bool read_quantity(struct span span, const struct unit *units, uint64_t *ret_value) {
    unsigned __int128 digits = 0, divisor = 1;
    unsigned count = 0, digit;
    for (; count <= 20 && span_take_digit(&span, 10, &digit); count++)
        digits = digits * 10 + digit;
    if (span_take_word(&span, "."))
        for (; span_take_digit(&span, 10, &digit); count++)
            if (count < 20) {
                digits = digits * 10 + digit;
                divisor *= 10;
            }

    span = span_trim(span.start, span.length);
    while (units->name && !span_is(span, units->name))
        units++;
    if (!count || !units->name)
        return false;
    unsigned __int128 value = (digits * units->scale + divisor - 1) / divisor;
    *ret_value = (uint64_t)value;
    return value <= UINT64_MAX;
}

static bool read_size(struct span span, uint64_t *ret_bytes) {
    static const struct unit units[] = {
        {"", 1},           {"b", 1},          {"k", KIB},         {"kb", KIB},  {"ki", KIB},
        {"kib", KIB},      {"m", MIB},        {"mb", MIB},        {"mi", MIB},  {"mib", MIB},
        {"g", GIB},        {"gb", GIB},       {"gi", GIB},        {"gib", GIB}, {"t", GIB << 10},
        {"tb", GIB << 10}, {"ti", GIB << 10}, {"tib", GIB << 10}, {NULL, 0},
    };
    if (span_take_word(&span, "0x"))
        return span_take_integer(&span, 16, ret_bytes) && span.length == 0;
    return read_quantity(span, units, ret_bytes);
}

const char *setting_get(const char *variable) {
    const char *value = getenv(variable);
    return value && span_trimmed(value).length ? value : NULL;
}

/* `choices` end with one that has no name. */
static int parse_choice(const char *text, const struct choice *choices, const char *wanted,
                        unsigned *ret_value) {
    while (choices->name && !span_is(span_trimmed(text), choices->name))
        choices++;
    if (!choices->name)
        return fail(OUTCOME_USAGE, "'%s' is not %s", text, wanted);
    *ret_value = choices->value;
    return 0;
}

int parse_signal_action(const char *text, enum signal_action *ret_action) {
    static const struct choice actions[] = {
        {"snapshot", ON_SIGNAL_SNAPSHOT},   {"suspend", ON_SIGNAL_SUSPEND},
        {"dump", ON_SIGNAL_DUMP},           {"dump-exit", ON_SIGNAL_DUMP_EXIT},
        {"dump_exit", ON_SIGNAL_DUMP_EXIT}, {0},
    };
    return parse_choice(text, actions, "an action; try snapshot, suspend, dump or dump-exit",
                        ret_action);
}

int parse_switch(const char *text, bool *ret_is_on) {
    static const struct choice values[] = {
        {"1", true},    {"on", true},     {"yes", true},
        {"true", true}, {"0", false},     {"off", false},
        {"no", false},  {"false", false}, {0},
    };
    unsigned value;
    TRY(parse_choice(text, values, "a switch; try 1 or 0", &value));
    *ret_is_on = value;
    return 0;
}

int parse_log_level(const char *text, enum log_level *ret_level) {
    static const struct choice levels[] = {
        {"error", LEVEL_ERROR}, {"warn", LEVEL_WARN},   {"warning", LEVEL_WARN},
        {"info", LEVEL_INFO},   {"debug", LEVEL_DEBUG}, {0},
    };
    return parse_choice(text, levels, "a log level; try error, warn, info or debug", ret_level);
}

int parse_codec(const char *text, enum codec *ret_codec) {
    static const struct choice codecs[] = {
        {"auto", CODEC_AUTO},    {"none", CODEC_NONE},
        {"off", CODEC_NONE},     {"lz4", CODEC_LZ4},
        {"zstd", CODEC_ZSTD},    {"floats", CODEC_FLOATS},
        {"float", CODEC_FLOATS}, {"bf16", CODEC_FLOATS},
        {"fp16", CODEC_FLOATS},  {0},
    };
    return parse_choice(text, codecs, "a codec; try auto, none, lz4, zstd or floats", ret_codec);
}

int parse_reading(const char *text, enum reading *ret_reading) {
    static const struct choice ways[] = {
        {"auto", READING_AUTO},     {"cached", READING_CACHED}, {"direct", READING_DIRECT},
        {"cufile", READING_CUFILE}, {"gds", READING_CUFILE},    {0},
    };
    return parse_choice(text, ways, "a way to read; try auto, cached, direct or cufile",
                        ret_reading);
}

int parse_limit(const char *text, uint64_t *ret_bytes) {
    return parse_size(span_is_off(span_trimmed(text)) ? "0" : text, ret_bytes);
}

/* Of a sum such as 1m30s, the part up to the end of its first unit. */
static struct span take_term(struct span *span) {
    size_t length = strspn(span->start, "0123456789." SPACES);
    length = MIN(length + strcspn(span->start + length, "0123456789."), span->length);
    struct span term = span_trim(span->start, length);
    *span = span_trim(span->start + length, span->length - length);
    return term;
}

int parse_duration(const char *text, uint64_t *ret_ms) {
    static const struct unit units[] = {
        {"", 1000},      {"ms", 1},         {"s", 1000},        {"sec", 1000},
        {"secs", 1000},  {"second", 1000},  {"seconds", 1000},  {"m", 60000},
        {"min", 60000},  {"mins", 60000},   {"minute", 60000},  {"minutes", 60000},
        {"h", 3600000},  {"hr", 3600000},   {"hour", 3600000},  {"hours", 3600000},
        {"d", 86400000}, {"day", 86400000}, {"days", 86400000}, {NULL, 0},
    };
    struct span rest = span_trimmed(text);
    const struct unit *allowed = units;
    uint64_t sum = 0, ms;
    do {
        if (!read_quantity(take_term(&rest), allowed, &ms) || ms > DURATION_MAX_MS - sum)
            return fail(OUTCOME_USAGE, "'%s' is not a duration; try 90, 1.5s, 2m or 250ms", text);
        sum += ms;
        allowed = units + 1; /* 1h30 would mean minutes */
    } while (rest.length);
    *ret_ms = sum;
    return 0;
}

int parse_idle(const char *text, uint64_t *ret_ms) {
    return parse_duration(span_is_off(span_trimmed(text)) ? "0" : text, ret_ms);
}

int parse_pool(const char *text, char ret_name[POOL_NAME_SIZE]) {
    struct span span = span_trimmed(text);
    if (span.length >= POOL_NAME_SIZE)
        return fail(OUTCOME_USAGE, "a pool's name has at most %d bytes", POOL_NAME_SIZE - 1);
    (void)snprintf(ret_name, POOL_NAME_SIZE, "%.*s", span_is_off(span) ? 0 : (int)span.length,
                   span.start);
    return 0;
}

int parse_keep(const char *text, uint64_t *ret_count) {
    struct span span = span_trimmed(text);
    uint64_t count = 0;
    if (!span_is(span, "all") && !span_is(span, "off") &&
        (!span_take_integer(&span, 10, &count) || span.length || !count))
        return fail(OUTCOME_USAGE, "'%s' is not a number of snapshots to keep; try 1, 5 or all",
                    text);
    *ret_count = count;
    return 0;
}

int parse_size(const char *text, uint64_t *ret_bytes) {
    uint64_t bytes;
    if (!read_size(span_trimmed(text), &bytes))
        return fail(OUTCOME_USAGE, "'%s' is not a size; try 4096, 0x1000, 1.5M or 8GiB", text);
    *ret_bytes = bytes;
    return 0;
}

int parse_arena(const char *text, uint64_t *ret_address, uint64_t *ret_size) {
    const char *comma = strchrnul(text, ',');
    uint64_t address, size = ARENA_DEFAULT_SIZE;
    if (!read_size(span_trim(text, (size_t)(comma - text)), &address) ||
        (*comma && !read_size(span_trimmed(comma + 1), &size)))
        return fail(OUTCOME_USAGE, "'%s' is not ADDRESS or ADDRESS,SIZE; try 0x300000000000,512G",
                    text);
    if (!address || !size || address % ARENA_STEP || size % ARENA_STEP)
        return fail(OUTCOME_USAGE,
                    "'%s' cannot be the arena: its address and size must be multiples of 2 MiB, "
                    "and not 0",
                    text);
    if (address >= ADDRESS_SPACE_END || size > (ADDRESS_SPACE_END - address) / 2)
        return fail(OUTCOME_USAGE,
                    "'%s' cannot be the arena: twice its size must fit between its address and "
                    "0x800000000000",
                    text);
    *ret_address = address;
    *ret_size = size;
    return 0;
}

int parse_tag(const char *text, char ret_tag[SNAPSHOT_TAG_SIZE]) {
    char tag[SNAPSHOT_TAG_SIZE];
    if (!tag_normalize(text, tag))
        return fail(OUTCOME_USAGE, "the tag '%.32s...' is over %d bytes long", text,
                    SNAPSHOT_TAG_SIZE - 1);
    if (!*tag)
        return fail(OUTCOME_USAGE, "the tag is empty");
    if (span_is(span_trimmed(tag), "latest"))
        return fail(OUTCOME_USAGE, "'%s' cannot be a tag: that word names the newest snapshot",
                    text);
    memcpy(ret_tag, tag, strlen(tag) + 1);
    return 0;
}

int check_tag(const char *text) {
    return parse_tag(text, (char[SNAPSHOT_TAG_SIZE]){0});
}
