/* The table that the members of a pool share: a file in /dev/shm, with a seat for each.
 *
 * A member holds a lock on its seat's byte, which the kernel drops however it ends. There is no
 * other lock, and all that the table says is advice: a member that dies or is stopped at any point
 * delays the others at most. Times are the wall clock's, which time namespaces share. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define ROSTER_SEATS 256
#define ROSTER_GPUS 64

enum stance {
    STANCE_AWAY,     /* it holds no memory, or the seat is free */
    STANCE_ARRIVING, /* it has its memory, and is loading it */
    STANCE_PRESENT,
    STANCE_LEAVING,
    STANCE_FIXED, /* it cannot be suspended */
};

enum plea {
    PLEA_NONE,
    PLEA_IF_IDLE,
    PLEA_EVEN_IF_BUSY,
};

struct seat {
    _Alignas(128) _Atomic uint32_t bell;
    _Atomic uint32_t stance;
    _Atomic uint64_t gpus;      /* bits of the table's list; none yet means any */
    _Atomic uint64_t used_ns;   /* its last use, or change of stance */
    _Atomic uint64_t idle_ns;   /* it counts as idle from then on */
    _Atomic uint64_t due_ns;    /* and has had its turn from then on */
    _Atomic uint64_t ticket_ns; /* its place in the queue, */
    _Atomic uint64_t expiry_ns; /* until then */
    atomic_bool is_capturing;   /* so it cannot be suspended while it stands there */

    /* Others write these. */
    _Atomic uint32_t plea;
    _Atomic uint64_t plea_ns;
    _Atomic uint64_t missed_ns; /* when it was first found dead */
};

struct table {
    _Atomic uint64_t departures;
    _Atomic uint64_t gpus[ROSTER_GPUS]; /* folded UUIDs, in order of first use */
    struct seat seats[ROSTER_SEATS];
};

/* Does nothing if it has a seat. */
int roster_join(const char *name);
void roster_leave(void);
void roster_drop_in_child(void);

/* Gives its seat, or NULL if it is in no pool. The table stays until the end of the block. */
#define ROSTER_SCOPE(own) __attribute__((cleanup(roster_release))) struct seat *own = roster_hold()
struct seat *roster_hold(void);
void roster_release(struct seat **own);

/* The rest needs a ROSTER_SCOPE that gave a seat. */
struct table *roster_table(void);
bool roster_is_alive(const struct seat *seat);

/* Brings its seat's GPUs up to date. The driver must not be checkpointed, if there are new ones. */
void roster_note_gpus(void);
