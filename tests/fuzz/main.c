#include <err.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static const struct target *chosen;
static unsigned long accepted_count;

void give_up(const char *condition, const char *file, int line) {
    warnx("%s:%d: %s is false; the last failure was: %s", file, line, condition, failure_text());
    abort();
}

bool is_accepted(int result) {
    REQUIRE(result == 0 || (result < 0 && *failure_text()));
    accepted_count += result == 0;
    return result == 0;
}

/* Into the working folder. One that is refused would leave the fuzzer at the first check. */
void add_seed(const void *bytes, size_t size) {
    static unsigned number;
    unsigned long before = accepted_count;
    chosen->run(bytes, size);
    REQUIRE(accepted_count > before);
    char name[32];
    (void)snprintf(name, sizeof name, "seed%u", number++);
    FILE *file = fopen(name, "we");
    REQUIRE(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

void add_file_as_seed(int fd) {
    size_t size = (size_t)lseek(fd, 0, SEEK_END);
    AUTO_FREE void *bytes = malloc(size);
    REQUIRE(bytes && pread_all(fd, bytes, size, 0) == 0);
    add_seed(bytes, size);
}

/* With no target named, lists them. */
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc;
    (void)argv;
    const char *name = getenv("GPUSNAP_FUZZ");
    const struct target *const tables[] = {store_targets, index_targets, message_targets,
                                           agent_targets};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        for (const struct target *target = tables[i]; target->name; target++) {
            if (!name)
                puts(target->name);
            else if (strcmp(name, target->name) == 0)
                chosen = target;
        }
    }
    if (!name)
        exit(0);
    if (!chosen)
        errx(2, "there is no target '%s'", name);
    if (chosen->seed)
        chosen->seed();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    failure_set("%s", "");
    chosen->run(bytes, size);
    return 0;
}
