/* Writes commands that the user can paste into the shell that started snapctl. */
#pragma once

#include <limits.h>
#include <pwd.h>
#include <stdbool.h>

struct command_line {
    const char *words[6]; /* those after "snapctl", up to the first NULL */
    const char *store;    /* added as --store, unless it is NULL or would be found without */
    bool needs_root;      /* it gets sudo even if this command had none */
};

/* The caller frees it. */
char *command_line_text(struct command_line line);

/* Prints "To PURPOSE: COMMAND", except with --json. */
void print_next(const char *purpose, struct command_line line);

/* The user who ran this command with sudo, or NULL. The next sudo will drop our variables. */
const char *sudo_user(void);

/* The store that a user has when no variable is set. False if `user` is NULL. */
bool usual_store_of(const struct passwd *user, char ret_path[PATH_MAX]);
