#include "tests/unit/snapctl/scratch.h"

#include <ftw.h>
#include <stdio.h>

char scratch_path[] = "/tmp/snapctl-test-XXXXXX";
struct store *scratch_store;

void scratch_store_open(void) {
    cr_assert(mkdtemp(scratch_path));
    ASSERT_DONE(store_open(scratch_path, STORE_WRITE, &scratch_store));
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

void scratch_remove(void) {
    store_close(scratch_store);
    (void)nftw(scratch_path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

struct store_writer *scratch_writer(void) {
    struct store_writer *writer;
    struct store_writer_options options = {.deadline_ns = UINT64_MAX};
    ASSERT_DONE(store_writer_new(scratch_store, &options, &writer));
    return writer;
}

struct snapshot_info scratch_publish(struct store_writer *writer, const void *log, size_t size) {
    struct snapshot_info info = {.kind = SNAPSHOT_GPU};
    ASSERT_DONE(store_writer_add_bytes(writer, log, size, &info.log));
    ASSERT_DONE(store_writer_publish(writer, &info));
    store_writer_free(writer);
    return info;
}
