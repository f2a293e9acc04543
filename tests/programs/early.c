/* Uses memory that a library allocated before main. */
#include "harness/gpu.h"
#include "plugins/early_user.h"

static void step(void) {
    report(digest_device(early_buffer(), EARLY_SIZE), "digest");
}

static void where(void) {
    report(early_buffer(), "address");
    report(EARLY_SIZE, "size");
}

int main(void) {
    EXPECT(early_buffer());
    return serve(COMMANDS({"step", step}, {"where", where}), NULL);
}
