#include "tests/unit/base/made_up.h"

#include <criterion/criterion.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>

#include "common/base/util.h"

char made_up_root[] = "/tmp/host-test-XXXXXX";

void made_up_open(void) {
    cr_assert(mkdtemp(made_up_root));
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void made_up_remove(void) {
    (void)nftw(made_up_root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

void made_up_put(const char *name, const char *text) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/%s", made_up_root, name);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        (void)mkdir(path, 0700);
        *slash = '/';
    }
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    cr_assert_eq(pwrite_all(fd, text, strlen(text), 0), 0);
}
