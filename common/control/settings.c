/* This runs inside other people's programs, so it never depends on their locale. */
#include "common/control/settings.h"

#include <errno.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "common/store/store.h"

#define SPACES " \t\r\n"
#define ARENA_STEP (2 * MIB)
#define ADDRESS_SPACE_END ((uint64_t)1 << 47)
#define DURATION_MAX_MS (UINT64_MAX / NS_PER_MS / 4) /* leaves room to add it to a clock */

/* A part of a string, not ended by a NUL. */
struct span {
    const char *start;
    size_t length;
};

struct unit {
    const char *name;
    uint64_t scale;
};

struct choice {
    const char *name;
    unsigned value;
};

static struct span trim(const char *start, size_t length) {
    for (; length && strchr(SPACES, *start); length--)
        start++;
    while (length && strchr(SPACES, start[length - 1]))
        length--;
    return (struct span){start, length};
}

static struct span trimmed(const char *text) {
    return trim(text, strlen(text));
}

static int lower(char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

/* Steps over the word, in either case, if the span starts with it. */
static bool take_word(struct span *span, const char *word) {
    size_t length = strlen(word);
    for (size_t i = 0; i < length; i++)
        if (i == span->length || lower(span->start[i]) != lower(word[i]))
            return false;
    *span = (struct span){span->start + length, span->length - length};
    return true;
}

static bool is_word(struct span span, const char *word) {
    return take_word(&span, word) && span.length == 0;
}

static bool take_digit(struct span *span, unsigned base, unsigned *ret_digit) {
    static const char digits[] = "0123456789abcdef";
    const char *found = span->length ? memchr(digits, lower(*span->start), base) : NULL;
    if (!found)
        return false;
    *ret_digit = (unsigned)(found - digits);
    *span = (struct span){span->start + 1, span->length - 1};
    return true;
}

/* False if there is no digit, or the number overflows. */
static bool take_integer(struct span *span, unsigned base, uint64_t *ret_value) {
    const char *start = span->start;
    uint64_t value = 0;
    for (unsigned digit; take_digit(span, base, &digit);)
        if (__builtin_mul_overflow(value, base, &value) ||
            __builtin_add_overflow(value, digit, &value))
            return false;
    *ret_value = value;
    return span->start != start;
}

/* Reads a decimal number and its unit, and rounds up to a whole number of the smallest unit. */
static bool read_quantity(struct span span, const struct unit *units, uint64_t *ret_value) {
    unsigned __int128 digits = 0, divisor = 1;
    unsigned count = 0, digit;
    for (; count <= 20 && take_digit(&span, 10, &digit); count++)
        digits = digits * 10 + digit;
    if (take_word(&span, "."))
        for (; take_digit(&span, 10, &digit); count++)
            if (count < 20) {
                digits = digits * 10 + digit;
                divisor *= 10;
            }

    span = trim(span.start, span.length);
    while (units->name && !is_word(span, units->name))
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
    if (take_word(&span, "0x"))
        return take_integer(&span, 16, ret_bytes) && span.length == 0;
    return read_quantity(span, units, ret_bytes);
}

const char *setting_get(const char *variable) {
    const char *value = getenv(variable);
    return value && trimmed(value).length ? value : NULL;
}

static const char *const signal_names[] = {
    [SIGHUP] = "HUP",   [SIGINT] = "INT",       [SIGQUIT] = "QUIT", [SIGILL] = "ILL",
    [SIGTRAP] = "TRAP", [SIGABRT] = "ABRT",     [SIGBUS] = "BUS",   [SIGFPE] = "FPE",
    [SIGKILL] = "KILL", [SIGUSR1] = "USR1",     [SIGSEGV] = "SEGV", [SIGUSR2] = "USR2",
    [SIGPIPE] = "PIPE", [SIGALRM] = "ALRM",     [SIGTERM] = "TERM", [SIGSTKFLT] = "STKFLT",
    [SIGCHLD] = "CHLD", [SIGCONT] = "CONT",     [SIGSTOP] = "STOP", [SIGTSTP] = "TSTP",
    [SIGTTIN] = "TTIN", [SIGTTOU] = "TTOU",     [SIGURG] = "URG",   [SIGXCPU] = "XCPU",
    [SIGXFSZ] = "XFSZ", [SIGVTALRM] = "VTALRM", [SIGPROF] = "PROF", [SIGWINCH] = "WINCH",
    [SIGIO] = "IO",     [SIGPWR] = "PWR",       [SIGSYS] = "SYS",
};

/* What follows RTMIN or RTMAX. */
static int read_realtime_signal(struct span span, int base, const char *sign) {
    uint64_t steps = 0;
    if (span.length && !(take_word(&span, sign) && take_integer(&span, 10, &steps)))
        return -1;
    if (span.length || steps > (uint64_t)(SIGRTMAX - SIGRTMIN))
        return -1;
    return *sign == '+' ? base + (int)steps : base - (int)steps;
}

/* Negative if it names no signal. */
static int read_signal(struct span span) {
    if (is_word(span, "none") || is_word(span, "off"))
        return 0;
    uint64_t number;
    struct span rest = span;
    if (take_integer(&rest, 10, &number))
        return rest.length == 0 && number <= (uint64_t)SIGRTMAX ? (int)number : -1;

    (void)take_word(&span, "SIG");
    if (take_word(&span, "RTMIN"))
        return read_realtime_signal(span, SIGRTMIN, "+");
    if (take_word(&span, "RTMAX"))
        return read_realtime_signal(span, SIGRTMAX, "-");
    for (int signal = 1; signal < (int)COUNT_OF(signal_names); signal++)
        if (is_word(span, signal_names[signal]))
            return signal;
    return -1;
}

/* NULL if the signal can be a trigger. */
static const char *why_no_trigger(int signal) {
    switch (signal) {
    case SIGKILL:
    case SIGSTOP:
        return "it cannot be caught";
    case SIGILL:
    case SIGTRAP:
    case SIGABRT:
    case SIGBUS:
    case SIGFPE:
    case SIGSEGV:
    case SIGSYS:
        return "it reports a fault in the program";
    case SIGCHLD:
    case SIGPIPE:
    case SIGXFSZ:
        return "the program's own work raises it";
    default:
        return signal > SIGSYS && signal < SIGRTMIN ? "the C library keeps it for itself" : NULL;
    }
}

int parse_signal(const char *text, int *ret_signal) {
    int signal = read_signal(trimmed(text));
    if (signal < 0)
        return fail(OUTCOME_USAGE, "'%s' is not a signal; try USR2, 12, RTMIN+1 or none", text);
    const char *why = why_no_trigger(signal);
    if (why)
        return fail(OUTCOME_USAGE, "'%s' cannot be the trigger, because %s; try USR1 or RTMIN+1",
                    text, why);
    *ret_signal = signal;
    return 0;
}

void signal_name(int signal, char ret_name[16]) {
    if (signal > 0 && signal < (int)COUNT_OF(signal_names))
        (void)snprintf(ret_name, 16, "SIG%s", signal_names[signal]);
    else if (signal == SIGRTMIN)
        (void)snprintf(ret_name, 16, "SIGRTMIN");
    else if (signal > SIGRTMIN && signal <= SIGRTMAX)
        (void)snprintf(ret_name, 16, "SIGRTMIN+%d", (unsigned char)(signal - SIGRTMIN));
    else
        (void)snprintf(ret_name, 16, "%d", signal);
}

/* `choices` end with one that has no name. */
static bool read_choice(const char *text, const struct choice *choices, unsigned *ret_value) {
    while (choices->name && !is_word(trimmed(text), choices->name))
        choices++;
    if (choices->name)
        *ret_value = choices->value;
    return choices->name;
}

int parse_signal_action(const char *text, enum signal_action *ret_action) {
    static const struct choice actions[] = {
        {"snapshot", ON_SIGNAL_SNAPSHOT},   {"suspend", ON_SIGNAL_SUSPEND},
        {"dump", ON_SIGNAL_DUMP},           {"dump-exit", ON_SIGNAL_DUMP_EXIT},
        {"dump_exit", ON_SIGNAL_DUMP_EXIT}, {0},
    };
    if (read_choice(text, actions, ret_action))
        return 0;
    return fail(OUTCOME_USAGE, "'%s' is not an action; try snapshot, suspend, dump or dump-exit",
                text);
}

int parse_log_level(const char *text, enum log_level *ret_level) {
    static const struct choice levels[] = {
        {"error", LEVEL_ERROR}, {"warn", LEVEL_WARN},   {"warning", LEVEL_WARN},
        {"info", LEVEL_INFO},   {"debug", LEVEL_DEBUG}, {0},
    };
    if (read_choice(text, levels, ret_level))
        return 0;
    return fail(OUTCOME_USAGE, "'%s' is not a log level; try error, warn, info or debug", text);
}

int parse_codec(const char *text, enum codec *ret_codec) {
    static const struct choice codecs[] = {
        {"auto", CODEC_AUTO},    {"none", CODEC_NONE},
        {"off", CODEC_NONE},     {"lz4", CODEC_LZ4},
        {"zstd", CODEC_ZSTD},    {"floats", CODEC_FLOATS},
        {"float", CODEC_FLOATS}, {"bf16", CODEC_FLOATS},
        {"fp16", CODEC_FLOATS},  {0},
    };
    if (read_choice(text, codecs, ret_codec))
        return 0;
    return fail(OUTCOME_USAGE, "'%s' is not a codec; try auto, none, lz4, zstd or floats", text);
}

int parse_reading(const char *text, enum reading *ret_reading) {
    static const struct choice ways[] = {
        {"auto", READING_AUTO},     {"cached", READING_CACHED}, {"direct", READING_DIRECT},
        {"cufile", READING_CUFILE}, {"gds", READING_CUFILE},    {0},
    };
    if (read_choice(text, ways, ret_reading))
        return 0;
    return fail(OUTCOME_USAGE, "'%s' is not a way to read; try auto, cached, direct or cufile",
                text);
}

static bool is_off(struct span span) {
    return is_word(span, "none") || is_word(span, "off");
}

int parse_limit(const char *text, uint64_t *ret_bytes) {
    return parse_size(is_off(trimmed(text)) ? "0" : text, ret_bytes);
}

/* Of a sum such as 1m30s, the part up to the end of its first unit. */
static struct span take_term(struct span *span) {
    size_t length = strspn(span->start, "0123456789." SPACES);
    length = MIN(length + strcspn(span->start + length, "0123456789."), span->length);
    struct span term = trim(span->start, length);
    *span = trim(span->start + length, span->length - length);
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
    struct span rest = trimmed(text);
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
    return parse_duration(is_off(trimmed(text)) ? "0" : text, ret_ms);
}

int parse_pool(const char *text, char ret_name[POOL_NAME_SIZE]) {
    struct span span = trimmed(text);
    if (span.length >= POOL_NAME_SIZE)
        return fail(OUTCOME_USAGE, "a pool's name has at most %d bytes", POOL_NAME_SIZE - 1);
    (void)snprintf(ret_name, POOL_NAME_SIZE, "%.*s", is_off(span) ? 0 : (int)span.length,
                   span.start);
    return 0;
}

int parse_keep(const char *text, uint64_t *ret_count) {
    struct span span = trimmed(text);
    uint64_t count = 0;
    if (!is_word(span, "all") && !is_word(span, "off") &&
        (!take_integer(&span, 10, &count) || span.length || !count))
        return fail(OUTCOME_USAGE, "'%s' is not a number of snapshots to keep; try 1, 5 or all",
                    text);
    *ret_count = count;
    return 0;
}

int parse_size(const char *text, uint64_t *ret_bytes) {
    uint64_t bytes;
    if (!read_size(trimmed(text), &bytes))
        return fail(OUTCOME_USAGE, "'%s' is not a size; try 4096, 0x1000, 1.5M or 8GiB", text);
    *ret_bytes = bytes;
    return 0;
}

int parse_arena(const char *text, uint64_t *ret_address, uint64_t *ret_size) {
    const char *comma = strchrnul(text, ',');
    uint64_t address, size = ARENA_DEFAULT_SIZE;
    if (!read_size(trim(text, (size_t)(comma - text)), &address) ||
        (*comma && !read_size(trimmed(comma + 1), &size)))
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

int check_tag(const char *text) {
    if (is_word(trimmed(text), "latest"))
        return fail(OUTCOME_USAGE, "'%s' cannot be a tag: that word names the newest snapshot",
                    text);
    if (strlen(text) >= SNAPSHOT_TAG_SIZE)
        return fail(OUTCOME_USAGE, "the tag '%.32s...' is over %d bytes long", text,
                    SNAPSHOT_TAG_SIZE - 1);
    return 0;
}

/* The home of the user named after a "~", or the caller's if there is no name. */
static int find_home(struct span name, char ret_path[PATH_MAX]) {
    const char *home = name.length ? NULL : setting_get("HOME");
    char user[LOGIN_NAME_MAX], strings[4096];
    struct passwd entry, *found = NULL;
    (void)snprintf(user, sizeof user, "%.*s", (int)name.length, name.start);
    if (name.length)
        (void)getpwnam_r(user, &entry, strings, sizeof strings, &found);
    else if (!home)
        (void)getpwuid_r(geteuid(), &entry, strings, sizeof strings, &found);
    if (found)
        home = found->pw_dir;
    if (!home || *home != '/' || strlen(home) >= PATH_MAX)
        return fail(OUTCOME_USAGE, "'~%s' names no home folder; give the store's full path", user);
    memcpy(ret_path, home, strlen(home) + 1);
    return 0;
}

/* Appends each component but ".". A ".." stays, because what it follows may be a link. */
static bool append_components(char path[PATH_MAX], struct span rest) {
    size_t length = strlen(path);
    while (length && path[length - 1] == '/')
        length--;
    for (const char *next = rest.start, *end = next + rest.length; next < end;) {
        struct span part = {next, MIN(strcspn(next, "/"), (size_t)(end - next))};
        next += part.length + 1;
        if (part.length == 0 || is_word(part, "."))
            continue;
        if (length + 1 + part.length >= PATH_MAX)
            return false;
        path[length++] = '/';
        memcpy(path + length, part.start, part.length);
        length += part.length;
    }
    if (length == 0)
        path[length++] = '/';
    path[length] = '\0';
    return true;
}

int parse_path(const char *text, char ret_path[PATH_MAX]) {
    struct span rest = trimmed(text);
    char path[PATH_MAX] = "";
    if (rest.length == 0)
        return fail(OUTCOME_USAGE, "the path is empty");
    if (take_word(&rest, "~")) {
        struct span user = {rest.start, MIN(strcspn(rest.start, "/"), rest.length)};
        TRY(find_home(user, path));
        rest = (struct span){rest.start + user.length, rest.length - user.length};
    } else if (*rest.start != '/' && !getcwd(path, sizeof path)) {
        return fail_errno(errno, "cannot find the folder that '%s' is relative to", text);
    }
    if (!append_components(path, rest))
        return fail(OUTCOME_USAGE, "the path '%.32s...' is over %d bytes long", text, PATH_MAX - 1);
    memcpy(ret_path, path, strlen(path) + 1);
    return 0;
}

int default_store(char ret_path[PATH_MAX]) {
    const char *store = setting_get("GPUSNAP_STORE");
    if (store)
        return parse_path(store, ret_path);

    /* The XDG specification says to ignore a relative path. */
    const char *data = setting_get("XDG_DATA_HOME");
    TRY(parse_path(data && strchr("/~", *data) ? data : "~/.local/share", ret_path));
    if (!append_components(ret_path, trimmed("gpusnap")))
        return fail(OUTCOME_USAGE, "the default store's path is too long; set GPUSNAP_STORE");
    return 0;
}
