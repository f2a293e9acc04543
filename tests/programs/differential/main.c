/* Usage: differential SEED [graphs|pools]. Each `step` makes a seeded run of driver calls, valid
 * and not, and reports every status and answer. Addresses differ between runs, so they are reported
 * as offsets. Calls whose effect the driver leaves undefined, such as on a destroyed stream, are
 * never made. */
#include <string.h>

#include "moves.h"

CUcontext context;
CUmodule module;
unsigned moves_made;

static unsigned short dice[3];
static void (*move)(void) = move_basics;
static int moves_per_step = 150;

size_t below(size_t limit) {
    return (size_t)nrand48(dice) % limit;
}

static void step(void) {
    for (int i = 0; i < moves_per_step; i++) {
        moves_made++;
        move();
        CHECK(cuCtxSynchronize());
    }
}

int main(int argc, char **argv) {
    EXPECT(argc == 2 || argc == 3);
    dice[1] = (unsigned short)strtoul(argv[1], NULL, 10);
    if (argc == 3 && strcmp(argv[2], "graphs") == 0) {
        move = move_graphs;
        moves_per_step = 1000;
    } else if (argc == 3) {
        EXPECT(strcmp(argv[2], "pools") == 0);
        move = move_pools;
    }
    context = open_gpu();
    module = load_kernels();
    return serve(COMMANDS({"step", step}), NULL);
}
