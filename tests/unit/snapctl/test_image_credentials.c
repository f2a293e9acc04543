#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/snapctl/scratch.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/image_credentials.h"
#include "tools/snapctl/criu/protobuf.h"

/* The numbers of CRIU's core.proto and creds.proto. */
enum {
    CORE_THREAD = 5,
    THREAD_CREDENTIALS = 10,
    CREDS_GROUPS = 14,
    CREDS_NO_NEW_PRIVS = 18,
};

static uint64_t own_number(const char *key) {
    AUTO_FREE char *line = process_find_line(getpid(), "status", key);
    cr_assert(line);
    return strtoull(line + strlen(key), NULL, 16);
}

/* Our own, but with one field changed. */
static void put_credentials(unsigned forged, struct protobuf *creds) {
    static const char *const sets[] = {
        [9] = "CapInh:", "CapPrm:", "CapEff:", "CapBnd:", [19] = "CapAmb:"};
    gid_t groups[256];
    int count = getgroups(COUNT_OF(groups), groups);
    for (unsigned id = 1; id <= 8; id++)
        protobuf_put_number(creds, id, (id % 2 ? getuid() : getgid()) ^ (id == forged));
    for (unsigned id = 0; id < COUNT_OF(sets); id++)
        for (unsigned half = 0; sets[id] && half < 2; half++)
            protobuf_put_number(
                creds, id, (uint32_t)(own_number(sets[id]) >> 32 * half) ^ (half && id == forged));
    for (int i = 0; i < count; i++)
        protobuf_put_number(creds, CREDS_GROUPS, groups[i]);
    if (forged == CREDS_GROUPS)
        protobuf_put_number(creds, CREDS_GROUPS, 12345);
    protobuf_put_number(creds, CREDS_NO_NEW_PRIVS,
                        own_number("NoNewPrivs:") ^ (forged == CREDS_NO_NEW_PRIVS));
}

static int check(pid_t child, unsigned forged) {
    AUTO_PROTOBUF struct protobuf creds = {0}, thread = {0}, core = {0}, image = {0};
    put_credentials(forged, &creds);
    protobuf_put_message(&thread, THREAD_CREDENTIALS, &creds);
    protobuf_put_message(&core, CORE_THREAD, &thread);
    protobuf_append(&image, (uint32_t[]){0, 0, (uint32_t)core.size}, 3 * sizeof(uint32_t));
    protobuf_append(&image, core.data, core.size);
    AUTO_CLOSE int folder = open(scratch_path, O_PATH | O_CLOEXEC);
    AUTO_CLOSE int fd = openat(folder, short_text("core-%d.img", child).text,
                               O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    cr_assert_eq(pwrite_all(fd, image.data, image.size, 0), 0);
    return image_check_credentials(folder, child);
}

Test(image_credentials, any_that_differs_from_the_kernels_is_refused, .init = scratch_store_open,
     .fini = scratch_remove) {
    static const unsigned fields[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 18, 19};
    pid_t child = fork(); /* which has one thread */
    if (child == 0)
        _exit((int)sleep(60));
    cr_expect_eq(check(child, 0), 0, "%s", failure_text());
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        cr_expect_eq(check(child, fields[i]), -OUTCOME_REFUSED, "field %u", fields[i]);
    cr_assert(kill(child, SIGKILL) == 0 && waitpid(child, NULL, 0) == child);
}
