#include "tools/snapctl/base/command_line.h"

#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/open.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789%+,-./:=@_"

const char *sudo_user(void) {
    return geteuid() == 0 ? setting_get("SUDO_USER") : NULL;
}

bool usual_store_of(const struct passwd *user, char ret_path[PATH_MAX]) {
    return user && snprintf(ret_path, PATH_MAX, "%s/.local/share/gpusnap", user->pw_dir) < PATH_MAX;
}

/* What a terminal must not be sent goes into $'...', where the shell reads \xNN. */
static void write_word(FILE *file, const char *word) {
    AUTO_FREE char *printable = text_printable(word);
    if (*word && !word[strspn(word, PLAIN_CHARACTERS)]) {
        (void)fputs(word, file);
        return;
    }
    bool has_escapes = strcmp(printable, word) != 0;
    (void)fputs(has_escapes ? "$'" : "'", file);
    for (const char *at = word; *at; at++) {
        if (has_escapes && !strchr(PLAIN_CHARACTERS " ", *at))
            (void)fprintf(file, "\\x%02x", (unsigned char)*at);
        else if (*at == '\'')
            (void)fputs("'\\''", file);
        else
            (void)fputc(*at, file);
    }
    (void)fputc('\'', file);
}

static bool resolves_to(const char *path, const char *real_path) {
    AUTO_FREE char *resolved = path ? realpath(path, NULL) : NULL;
    return resolved && strcmp(resolved, real_path) == 0;
}

/* sudo has a PATH of its own, and snapd has a program of the same name. */
static void write_program(FILE *file, bool with_sudo) {
    AUTO_FREE char *self = realpath("/proc/self/exe", NULL), *found = program_find("snapctl");
    bool is_on_path = !self || (with_sudo ? resolves_to("/usr/local/bin/snapctl", self) ||
                                                resolves_to("/usr/bin/snapctl", self)
                                          : resolves_to(found, self));
    (void)fputs(with_sudo ? "sudo " : "", file);
    write_word(file, is_on_path ? "snapctl" : self);
}

static bool is_found_unasked(const char *store, bool with_sudo) {
    if (store_real_path(store) != store) /* the agent's */
        return true;
    char usual[PATH_MAX];
    bool is_known = with_sudo ? usual_store_of(getpwuid(0), usual) : default_store(usual) == 0;
    return is_known && strcmp(store, usual) == 0;
}

char *command_line_text(struct command_line line) {
    char *text = NULL;
    size_t size;
    FILE *file = must(open_memstream(&text, &size));
    bool with_sudo = sudo_user() || (line.needs_root && geteuid() != 0);
    write_program(file, with_sudo);
    for (size_t i = 0; i < COUNT_OF(line.words) && line.words[i]; i++) {
        (void)fputc(' ', file);
        write_word(file, line.words[i]);
    }
    if (line.store && !is_found_unasked(line.store, with_sudo)) {
        (void)fputs(" --store ", file);
        write_word(file, line.store);
    }
    return must(fclose(file) == 0 ? text : NULL);
}

void print_next(const char *purpose, struct command_line line) {
    if (output_is_json())
        return;
    AUTO_FREE char *text = command_line_text(line);
    print_line("To %s: %s", purpose, text);
}
