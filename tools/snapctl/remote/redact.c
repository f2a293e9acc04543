#include "tools/snapctl/remote/redact.h"

#include <sha2.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/spawn.h"

#define MARK_START "[hidden "
#define MARK_END "]"
#define MARK_DIGITS 16

/* The first word of a title that a program has set may hold anything. */
static bool names_a_program(const char *word) {
    AUTO_FREE char *found = strchr(word, '/') ? NULL : program_find(word);
    return found || (strchr(word, '/') && is_executable(word));
}

/* The boot is the same for all of a process's snapshots, and never reaches the remote. So no one
 * there can try guesses at the arguments against the digest. */
static void redact_command(struct snapshot_info *info, struct hash boot) {
    SHA2_CTX context;
    char digest[SHA256_DIGEST_STRING_LENGTH];
    SHA256Init(&context);
    SHA256Update(&context, (const uint8_t *)&boot, sizeof boot);
    SHA256Update(&context, (const uint8_t *)info->command, strlen(info->command));
    SHA256End(&context, digest);

    AUTO_FREE char *word = must(strndup(info->command, strcspn(info->command, " ")));
    const char *program = names_a_program(word) ? basename(word) : "";
    (void)snprintf(info->command, sizeof info->command, "%s%s" MARK_START "%.*s" MARK_END, program,
                   *program ? " " : "", MARK_DIGITS, digest);
}

/* A reason's details are in brackets, and may be a path or a variable's value. */
static void redact_reasons(char *reasons) {
    for (char *details; (details = strstr(reasons, " ("));) {
        const char *end = strchrnul(details, '\n');
        memmove(details, end, strlen(end) + 1);
    }
}

bool is_redacted(const struct snapshot_info *info) {
    const char *mark = strstr(info->command, MARK_START);
    if (!mark || mark > strchr(info->command, ' ') + 1)
        return false;
    const char *digits = mark + strlen(MARK_START);
    return strspn(digits, "0123456789abcdef") == MARK_DIGITS &&
           strcmp(digits + MARK_DIGITS, MARK_END) == 0;
}

struct snapshot_info redact_description(const struct snapshot *snapshot) {
    struct snapshot_info info = *snapshot_info(snapshot);
    if (!is_redacted(&info)) /* as one that was pulled is */
        redact_command(&info, snapshot_boot(snapshot));
    redact_reasons(info.reasons);
    return info;
}
