#include "tests/driver/setting.h"

#include <stdio.h>

static char *copy_unless_empty(const char *text) {
    return text && *text ? duplicate(text, strlen(text) + 1) : NULL;
}

char *setting_text(const char *name) {
    const char *path = getenv("SIMCUDA_HOST_FILE"), *value = getenv(name);
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file)
        return copy_unless_empty(value);
    char line[4 * KIB];
    size_t length = strlen(name);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, name, length) == 0 && line[length] == '=') {
            line[strcspn(line, "\n")] = '\0';
            value = line + length + 1;
            break;
        }
    (void)fclose(file);
    return copy_unless_empty(value);
}

void setting_reject(const char *name, const char *value) {
    complain("cannot use %s=%s", name, value);
    abort();
}

uint64_t setting_number(const char *name, uint64_t otherwise, uint64_t most) {
    AUTO_FREE char *text = setting_text(name);
    if (!text)
        return otherwise;
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    if (*end || number > most)
        setting_reject(name, text);
    return number;
}
