/* The processes of a dump, and what they hold. */
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include "tools/snapctl/client/job.h"

#define ANONYMOUS "anon_inode:"
#define HELD_AS_MAPPING (-1)
#define HELD_AS_FOLDER (-2) /* the working directory, or the root */

/* A descriptor, a mapping of a file, or the working directory. */
struct file_ref {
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
    struct file_ref *refs;         /* by process */
    size_t count, capacity;
};

static inline const struct file_ref *tree_end(const struct tree *tree) {
    return tree->refs + tree->count;
}

/* The program that `pid` is, or that it stands for if it is a snapctl that waits for one. */
pid_t tree_root(pid_t pid);

int tree_read(pid_t root, struct tree *tree);

/* For a copy that is yet to run. It is quicker, and leaves out the mappings. */
int tree_read_copy(pid_t init, pid_t root, struct tree *tree);

void tree_free(struct tree *tree);

bool file_refs_are_of_one_file(const struct file_ref *a, const struct file_ref *b);

/* Whether it is a file with contents of its own, unlike those of /proc, or shared memory. */
bool file_ref_is_plain_file(const struct file_ref *ref);

bool file_ref_is_gpu_device(const struct file_ref *ref);

/* Whether it is an eventfd, or another of those that have no file and that a dump carries. */
bool file_ref_is_known_anonymous(const struct file_ref *ref);

/* Either end of one. */
bool file_ref_is_terminal(const struct file_ref *ref);

/* The PID of a path such as /proc/PID/stat, or 0. */
pid_t file_ref_proc_pid(const struct file_ref *ref);

/* Its file system's, as statfs() gives it. */
long file_ref_magic(const struct file_ref *ref);

/* Those of a memfd, or 0. */
int file_ref_seals(const struct file_ref *ref);

/* The first of the process's that matches, or NULL. */
const struct file_ref *tree_find(const struct tree *tree, const struct process *process,
                                 bool (*matches)(const struct file_ref *));

/* The line with this text in a descriptor's fdinfo, which the caller frees; or NULL. */
char *file_ref_info_line(const struct file_ref *ref, const char *text);

/* The number after such as "flags:" there. */
uint64_t file_ref_info(const struct file_ref *ref, const char *key);

/* What a user needs at its path to dump and restore it, as for access(). */
int file_ref_rights(const struct file_ref *ref);

/* A descriptor of our own for the same open file, or -1. */
int file_ref_borrow(const struct file_ref *ref);

/* A socket's option, or -1. */
int file_ref_socket_option(const struct file_ref *ref, int option);

/* CRIU's name for the file, to mark it as external. */
struct external_key {
    char text[48];
};
struct external_key file_ref_key(const struct file_ref *ref);
