/* The processes of a dump, and what they hold. */
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include "tools/snapctl/client/job.h"

#define HELD_AS_MAPPING (-1)
#define HELD_AS_FOLDER (-2) /* the working directory */

/* A descriptor, a mapping of a file, or the working directory. */
struct holding {
    const struct process *process;
    int fd;
    char *link;   /* in /proc; it reaches the file whatever has become of its name */
    char *target; /* the link's text, without " (deleted)" */
    bool deleted; /* under that name */
    bool readable, writable;
    bool shared;  /* a mapping whose writes reach the file */
    bool foreign; /* opened in another mount namespace, so CRIU cannot find it by itself */
    struct statx status;
};

/* Start from {0}. */
struct tree {
    struct process_list processes; /* the root first */
    struct holding *holdings;      /* by process */
    size_t count, capacity;
};

static inline const struct holding *tree_end(const struct tree *tree) {
    return tree->holdings + tree->count;
}

/* The program that `pid` is, or that it stands for if it is a snapctl that waits for one. */
pid_t tree_root(pid_t pid);

int tree_read(pid_t root, struct tree *tree);
void tree_free(struct tree *tree);

bool holdings_are_of_one_file(const struct holding *a, const struct holding *b);

/* Whether it is a file with contents of its own, unlike those of /proc, or shared memory. */
bool holding_is_plain_file(const struct holding *holding);

bool holding_is_gpu_device(const struct holding *holding);

/* The first of the process's that matches, or NULL. */
const struct holding *tree_find(const struct tree *tree, const struct process *process,
                                bool (*matches)(const struct holding *));

/* The number after such as "flags:" in a descriptor's fdinfo. */
uint64_t holding_info(const struct holding *holding, const char *key);

/* A descriptor of our own for the same open file, or -1. */
int holding_borrow(const struct holding *holding);

/* A socket's option, or -1. */
int holding_socket_option(const struct holding *holding, int option);

/* CRIU's name for the file, to mark it as external. */
struct external_key {
    char text[48];
};
struct external_key holding_key(const struct holding *holding);
