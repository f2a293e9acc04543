#include <sys/resource.h>
#include <unistd.h>

#include "common/base/util.h"
#include "common/protocol/lent_packs.h"
#include "common/protocol/protocol.h"
#include "tests/unit/snapctl/scratch.h"

#define PACKS (2 * CONTROL_FDS_MAX + 3)

static struct blob blob_of(const uint64_t *number) {
    return (struct blob){.size = sizeof *number, .root = hash_of(number, sizeof *number)};
}

/* Each pack holds its own number. */
static struct snapshot_info publish_packs(void) {
    struct store_writer *writer = scratch_writer();
    for (uint64_t number = 1; number <= PACKS; number++) {
        struct pack_writer *packs;
        struct packed chunk = {&number, sizeof number, CODEC_NONE};
        ASSERT_DONE(pack_writer_new(writer, &packs));
        ASSERT_DONE(pack_writer_put(packs, blob_of(&number).root, &chunk));
        ASSERT_DONE(pack_writer_finish(packs));
    }
    return scratch_publish(writer, "log", 3);
}

Test(lent_packs, outlast_their_store_and_a_shortage_of_descriptors, .init = scratch_store_open) {
    struct snapshot_info info = publish_packs();
    CLEANUP(snapshot_close_pointed) struct snapshot *lender = NULL, *borrower = NULL;
    ASSERT_DONE(snapshot_open(scratch_store, info.id, &lender));
    ASSERT_DONE(snapshot_open(scratch_store, info.id, &borrower));
    cr_assert(snapshot_pack_fd(lender, PACKS - 1));
    rlim_t middle = (rlim_t)*snapshot_pack_fd(borrower, PACKS / 2 + 10);
    packs_let_go(borrower);
    scratch_remove();
    AUTO_CLOSE int socket = packs_lend(lender);

    struct rlimit usual;
    cr_assert_eq(getrlimit(RLIMIT_NOFILE, &usual), 0);
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &(struct rlimit){middle, usual.rlim_max}), 0);
    int result = packs_borrow(borrower, socket);
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &usual), 0);
    cr_assert_eq(result, -OUTCOME_RETRY);

    ASSERT_DONE(packs_borrow(borrower, socket));
    for (uint64_t number = 1, found; number <= PACKS; number++) {
        struct blob blob = blob_of(&number);
        ASSERT_DONE(snapshot_read(borrower, &blob, 0, &found, sizeof found));
        cr_expect_eq(found, number);
    }
}
