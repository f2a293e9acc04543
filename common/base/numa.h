/* Keeps threads and buffers on one NUMA node. This is only for speed, so nothing here fails, and a
 * negative node means no preference. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <stddef.h>

/* Clang takes a variable that only its cleanup uses for unused. */
struct __attribute__((unused)) node_visit {
    bool moved;
    cpu_set_t before;
};

/* Confines the calling thread, and those that it starts meanwhile, to the node's CPUs among those
 * that it is allowed. Does nothing if there are none. The same thread must leave:
 *     CLEANUP(node_leave) struct node_visit visit = node_enter(node); */
struct node_visit node_enter(int node);
void node_leave(struct node_visit *visit);

/* cpu_count(), but no more than node_enter would leave. */
unsigned node_cpu_count(int node);

/* Asks that the range's pages come from the node when they are first touched. */
void node_prefer(void *start, size_t size, int node);

/* node_enter, looking for /sys in the folder `root`. */
struct node_visit node_enter_under(const char *root, int node);
