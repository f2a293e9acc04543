#include "dialogue.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SPACES " \n"

static char *unread_words;
static bool reply_started;

void give_up(const char *file, int line, const char *what, int status) {
    if (status)
        (void)fprintf(stderr, "%s:%d: %s returned %d\n", file, line, what, status);
    else
        (void)fprintf(stderr, "%s:%d: expected %s\n", file, line, what);
    _exit(1);
}

const char *next_word(void) {
    const char *word = strtok_r(NULL, SPACES, &unread_words);
    EXPECT(word);
    return word;
}

uint64_t next_number(void) {
    return strtoull(next_word(), NULL, 0);
}

const char *remaining_words(void) {
    const char *words = strtok_r(NULL, "\n", &unread_words);
    EXPECT(words);
    return words;
}

__attribute__((format(printf, 1, 0))) static void start_field(const char *format, va_list values) {
    printf("%s\"", reply_started ? ", " : "{");
    vprintf(format, values);
    printf("\": ");
    reply_started = true;
}

void report(uint64_t value, const char *name_format, ...) {
    va_list values;
    va_start(values, name_format);
    start_field(name_format, values);
    va_end(values);
    printf("%" PRIu64, value);
}

void report_text(const char *text, const char *name_format, ...) {
    va_list values;
    va_start(values, name_format);
    start_field(name_format, values);
    va_end(values);
    printf("\"%s\"", text);
}

void report_fields_of(const char *reply) {
    int length = (int)(strlen(reply) - strlen("{}\n"));
    if (length > 0) {
        printf("%s%.*s", reply_started ? ", " : "{", length, reply + 1);
        reply_started = true;
    }
}

uint64_t say(uint64_t value, const char *file, int line) {
    static unsigned said;
    const char *folder_end = strrchr(file, '/');
    report(value, "%u: %s:%d", said++, folder_end ? folder_end + 1 : file, line);
    return value;
}

static void end_reply(void) {
    puts(reply_started ? "}" : "{}");
    EXPECT(fflush(stdout) == 0);
    reply_started = false;
}

static const struct command *find_command(const struct command *table, const char *name) {
    for (; table && table->name; table++)
        if (strcmp(table->name, name) == 0)
            return table;
    return NULL;
}

/* Waits in poll, because ThreadSanitizer holds back signals that arrive during a read. */
static bool read_line(char *line, int size) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    while (poll(&input, 1, -1) < 0)
        EXPECT(errno == EINTR);
    return fgets(line, size, stdin) != NULL;
}

int serve(const struct command *commands, const struct command *more) {
    static char line[256];
    EXPECT(setvbuf(stdin, NULL, _IONBF, 0) == 0);
    for (end_reply(); read_line(line, sizeof line); end_reply()) {
        const char *name = strtok_r(line, SPACES, &unread_words);
        EXPECT(name);
        const struct command *command = find_command(commands, name);
        if (!command)
            command = find_command(more, name);
        EXPECT(command);
        command->run();
    }
    return ferror(stdin);
}

const char *beside_program(const char *folder, const char *name) {
    static _Thread_local char path[PATH_MAX];
    char program[PATH_MAX];
    EXPECT(realpath("/proc/self/exe", program));
    EXPECT(snprintf(path, sizeof path, "%s/%s/%s", dirname(program), folder, name) < PATH_MAX);
    return path;
}
