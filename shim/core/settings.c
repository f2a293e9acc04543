#include "shim/core/settings.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

#include "common/base/failure.h"
#include "common/base/util.h"

#define SETTING_COUNT 15

static struct settings values = {
    .level = LEVEL_WARN,
    .signal = SIGUSR2,
    .on_signal = ON_SIGNAL_SNAPSHOT,
    .arena_start = ARENA_DEFAULT_ADDRESS,
    .arena_size = ARENA_DEFAULT_SIZE,
    .compress = CODEC_AUTO,
    .spare_bytes = UINT64_MAX,
};

static char mistakes[SETTING_COUNT][FAILURE_TEXT_MAX / 2];
static size_t mistake_count;

static void check(const char *variable, int result) {
    if (result < 0)
        (void)snprintf(mistakes[mistake_count++], sizeof *mistakes, "ignoring %s: %.400s", variable,
                       failure_text());
}

#define READ(variable, parse, ...)                                                                 \
    check(variable, setting_get(variable) ? parse(setting_get(variable), __VA_ARGS__) : 0)

static void read_options(void) {
    READ("GPUSNAP_LOG", parse_log_level, &values.level);
    READ("GPUSNAP_SIGNAL", parse_signal, &values.signal);
    READ("GPUSNAP_ON_SIGNAL", parse_signal_action, &values.on_signal);
    READ("GPUSNAP_ARENA", parse_arena, &values.arena_start, &values.arena_size);
    READ("GPUSNAP_COMPRESS", parse_codec, &values.compress);
    READ("GPUSNAP_IO", parse_reading, &values.reading);
    READ("GPUSNAP_RAM", parse_limit, &values.ram_bytes);
    READ("GPUSNAP_SPARE", parse_limit, &values.spare_bytes);
    READ("GPUSNAP_IDLE", parse_idle, &values.idle_ms);
    READ("GPUSNAP_POOL", parse_pool, values.pool);
    READ("GPUSNAP_KEEP", parse_keep, &values.keep);
    READ("GPUSNAP_DRIVER_EXPORTS", parse_switch, &values.driver_exports);
    READ("GPUSNAP_SINGLE_HOST", parse_switch, &values.is_single_host);
    const char *tag = getenv("GPUSNAP_TAG"); /* a blank one is a mistake, and not unset */
    check("GPUSNAP_TAG", tag ? parse_tag(tag, values.tag) : 0);
    check("GPUSNAP_STORE", default_store(values.store));
}

const struct settings *settings(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, read_options);
    return &values;
}

void settings_report_mistakes(void) {
    (void)settings();
    for (size_t i = 0; i < mistake_count; i++)
        say(LEVEL_ERROR, "%s", mistakes[i]);
}

void say(enum log_level level, const char *format, ...) {
    if (level > settings()->level)
        return;
    int program_errno = errno;
    char line[2 * FAILURE_TEXT_MAX] = "gpusnap: ";
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);

    for (; line[length]; length++)
        if ((unsigned char)line[length] < ' ')
            line[length] = ' ';
    line[length++] = '\n';
    (void)!write(STDERR_FILENO, line, length);
    errno = program_errno;
}
