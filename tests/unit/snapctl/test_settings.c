#include <signal.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/settings/parse_values.h"
#include "tests/unit/snapctl/scratch.h"

struct example {
    const char *text;
    uint64_t value;
};

static void expect_read(int (*parse)(const char *, uint64_t *), const struct example *readings) {
    for (; readings->text; readings++) {
        uint64_t value;
        ASSERT_DONE(parse(readings->text, &value));
        cr_expect_eq(value, readings->value, "%s", readings->text);
    }
}

static void expect_refused(int (*parse)(const char *, uint64_t *), const char *const *texts) {
    for (; *texts; texts++) {
        uint64_t value;
        cr_expect_eq(parse(*texts, &value), -OUTCOME_USAGE, "%s", *texts);
        cr_expect(strstr(failure_text(), *texts), "%s", failure_text());
    }
}

#define EXPECT_READ(parse, ...) expect_read(parse, (struct example[]){__VA_ARGS__, {0}})
#define EXPECT_REFUSED(parse, ...) expect_refused(parse, (const char *[]){__VA_ARGS__, NULL})

Test(settings, durations) {
    EXPECT_READ(parse_duration, {"90", 90000}, {" 1.5s ", 1500}, {"2m", 120000}, {"250 MS", 250},
                {".3", 300}, {"0", 0}, {"0.0001", 1}, {"1h", 3600000}, {"5 minutes", 300000},
                {"1m30s", 90000}, {"1 day 1 hour ", 90000000});
    EXPECT_REFUSED(parse_duration, "", ".", "-1", "soon", "1x", "1.2.3", "nan", "1h30", "1 2s",
                   "1e3", "9999999999999h");
}

Test(settings, sizes) {
    EXPECT_READ(parse_size, {"4096", 4096}, {"0x1B", 27}, {"8G", 8 * GIB}, {"8 GiB", 8 * GIB},
                {"16Gi", 16 * GIB}, {"1.5M", 1536 * KIB}, {"010", 10},
                {"18446744073709551615", UINT64_MAX});
    EXPECT_REFUSED(parse_size, "0x", "0x1g", "G", "-4", "18446744073709551616",
                   "0x10000000000000000", "99999999T", "1000000000000000000000000");
}

static int signal_of(const char *text, uint64_t *ret_signal) {
    int signal;
    TRY(parse_signal(text, &signal));
    *ret_signal = (uint64_t)signal;
    return 0;
}

Test(settings, signals) {
    EXPECT_READ(signal_of, {"usr2", SIGUSR2}, {"SIGUSR1", SIGUSR1}, {" 12\n", 12}, {"None", 0},
                {"rtmin+1", (uint64_t)SIGRTMIN + 1}, {"SIGRTMAX-2", (uint64_t)SIGRTMAX - 2});
    EXPECT_REFUSED(signal_of, "KILL", "segv", "32", "65", "RTMIN+99", "RTMIN-1", "SIG", "12x");
}

Test(settings, a_signals_name_reads_back) {
    for (int signal = SIGRTMIN; signal <= SIGRTMAX; signal++) {
        char name[16];
        signal_name(signal, name);
        EXPECT_READ(signal_of, {name, (uint64_t)signal});
    }
}

static int arena_end(const char *text, uint64_t *ret_end) {
    uint64_t address, size;
    TRY(parse_arena(text, &address, &size));
    *ret_end = address + size;
    return 0;
}

Test(settings, arenas) {
    EXPECT_READ(arena_end, {"0x300000000000", 0x300000000000 + ARENA_DEFAULT_SIZE},
                {"0x300000000000, 64G", 0x300000000000 + 64 * GIB});
    EXPECT_REFUSED(arena_end, "0", "0x300000001000", "0x300000000000,1M", "0x300000000000,",
                   "0x7f0000000000", "high");
}

Test(settings, words) {
    enum log_level level;
    enum signal_action action;
    ASSERT_DONE(parse_log_level(" Debug", &level));
    ASSERT_DONE(parse_signal_action("SUSPEND ", &action));
    cr_expect(level == LEVEL_DEBUG && action == ON_SIGNAL_SUSPEND);
    cr_expect_eq(parse_log_level("loud", &level), -OUTCOME_USAGE);
    ASSERT_DONE(parse_signal_action("Dump-Exit", &action));
    cr_expect_eq(action, ON_SIGNAL_DUMP_EXIT);
    cr_expect_eq(parse_signal_action("sus", &action), -OUTCOME_USAGE);
}

Test(settings, tags) {
    char longest[SNAPSHOT_TAG_SIZE + 1] = "";
    memset(longest, 'x', SNAPSHOT_TAG_SIZE - 1);
    cr_expect_eq(check_tag(longest), 0);
    longest[SNAPSHOT_TAG_SIZE - 1] = 'x';
    cr_expect_eq(check_tag(longest), -OUTCOME_USAGE);
    cr_expect_eq(check_tag("latest"), -OUTCOME_USAGE);
}

Test(settings, paths) {
    static const char *const cases[][2] = {
        {"~", "/home/ada"}, {"~/a b/", "/home/ada/a b"}, {"./x//y/.", "/usr/x/y"},
        {" /", "/"},        {"../x", "/usr/../x"},       {"a/~", "/usr/a/~"},
    };
    cr_assert(setenv("HOME", "/home/ada/", 1) == 0 && chdir("/usr") == 0);
    char path[PATH_MAX + 1];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ASSERT_DONE(parse_path(cases[i][0], path));
        cr_expect_str_eq(path, cases[i][1]);
    }
    memset(path, 'x', PATH_MAX);
    path[PATH_MAX] = '\0';
    cr_expect_eq(parse_path(path, path), -OUTCOME_USAGE);
}

static void expect_default_store(const char *variable, const char *value, const char *expected) {
    char path[PATH_MAX];
    cr_assert_eq(setenv(variable, value, 1), 0);
    ASSERT_DONE(default_store(path));
    cr_expect_str_eq(path, expected);
}

Test(settings, the_default_store) {
    cr_assert(setenv("HOME", "/home/ada", 1) == 0 && setenv("GPUSNAP_STORE", " ", 1) == 0);
    expect_default_store("XDG_DATA_HOME", "relative", "/home/ada/.local/share/gpusnap");
    expect_default_store("XDG_DATA_HOME", "/data", "/data/gpusnap");
    expect_default_store("GPUSNAP_STORE", "~/snaps", "/home/ada/snaps");
}
