/* The table that the members of a pool share: a file in /dev/shm, with a slot for each.
 *
 * A member holds a lock on its slot's byte, which the kernel drops however it ends. There is no
 * other lock, and all that the table says is advice: a member that dies or is stopped at any point
 * delays the others at most. Times are the wall clock's, which time namespaces share. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define MEMBER_SLOTS 256
#define MEMBER_TABLE_GPUS 64

enum member_state {
    MEMBER_AWAY,     /* it holds no memory, or the slot is free */
    MEMBER_ARRIVING, /* it is taking its memory, and loading it */
    MEMBER_PRESENT,
    MEMBER_LEAVING,
    MEMBER_FIXED,        /* it cannot be suspended */
    MEMBER_CONTEXT_ONLY, /* it has left, but for its context */
};

enum evict_request {
    EVICT_NONE,
    EVICT_IF_IDLE,
    EVICT_EVEN_IF_BUSY,
};

struct slot {
    _Alignas(128) _Atomic uint32_t futex;
    _Atomic uint32_t state;
    _Atomic uint64_t gpus;      /* bits of the table's list; none yet means any */
    _Atomic uint64_t used_ns;   /* its last use, or change of state */
    _Atomic uint64_t idle_ns;   /* it counts as idle from then on */
    _Atomic uint64_t due_ns;    /* and has had its turn from then on */
    _Atomic uint64_t queued_ns; /* its place in the queue, */
    _Atomic uint64_t expiry_ns; /* until then */
    atomic_bool is_capturing;   /* so it cannot be suspended while it is queued */

    /* Others write these. */
    _Atomic uint32_t evict_request;
    _Atomic uint64_t evict_request_ns;
    _Atomic uint64_t found_dead_ns; /* when it was first found dead */

    /* Its own again, for a job of several members. */
    _Atomic uint64_t job_gpus; /* the others': it is queued for those too */
    _Atomic uint64_t resume;   /* the same in all that are being resumed together, or 0 */
    atomic_bool has_turn;      /* that resume is taking its memory, and so heads the queue */

    atomic_bool is_for_another; /* so no one waits on its futex */
};

struct table {
    _Atomic uint64_t departures;
    _Atomic uint64_t gpus[MEMBER_TABLE_GPUS]; /* folded UUIDs, in order of first use */
    struct slot slots[MEMBER_SLOTS];
};

/* What the pool needs to know of a member's program. */
struct member_program {
    const _Atomic uint64_t *devices; /* a bit for each that it has had a context on */
    const atomic_uint *open_captures;
    bool (*sleeps)(void);
};

/* Does nothing if it has a slot. */
int member_table_join(const char *name, const struct member_program *program);
void member_table_leave(void);
void member_table_drop_in_child(void);

/* In place of joining, a process may hold a slot for each of several programs that are no members.
 * Requests to those change the times of the table's file, whose descriptor this gives. Children
 * keep the table. With an empty name, no other process can open it. */
int member_table_open_for_others(const char *name, int *ret_fd);
int member_table_take_slot(struct slot **ret_slot);

/* Unless the slot is away, the others take its memory to be coming free. */
void member_table_free_slot(struct slot *slot);

/* Makes that its slot, in all that follows. */
void member_table_act_for(struct slot *slot);

/* Gives its slot, or NULL if it is in no pool. The table stays until the end of the block. */
#define MEMBER_TABLE_SCOPE(own)                                                                    \
    __attribute__((cleanup(member_table_release))) struct slot *own = member_table_hold()
struct slot *member_table_hold(void);
void member_table_release(struct slot **own);

/* The rest needs a MEMBER_TABLE_SCOPE that gave a slot. */
struct table *member_table_get(void);
const struct member_program *member_table_program(void); /* NULL if it acts for another */
bool member_table_is_alive(const struct slot *slot);
void member_table_signal(struct slot *slot);

/* A device's part in a slot's `gpus`. */
uint64_t member_table_gpu_bits(int device);

/* Of another's slot. 0 if that has died, or is outside our PID namespace. */
pid_t member_table_pid(const struct slot *slot);

/* Brings its slot's GPUs up to date. The driver must not be checkpointed, if there are new ones. */
void member_table_note_gpus(void);
