/* Edits an image, so that some descriptors come from whoever restores it. CRIU can inherit a pipe
 * only as a pipe and a terminal only as a terminal, but takes anything in place of a named file. */
#pragma once

#include <jansson.h>
#include <sys/stat.h>

#include "common/protocol/address_move.h"
#include "tools/snapctl/base/text.h"
#include "tools/snapctl/criu/protobuf.h"

/* One file of the image, whole, and the entries after its header. */
int image_load(int folder, const char *name, struct protobuf *image);
int image_save(int folder, const char *name, const struct protobuf *image);
struct span image_entries(const struct protobuf *image);

/* A descriptor, and which of the restorer's takes its place. */
struct descriptor_edit {
    pid_t inner_pid;
    int fd;
    unsigned slot;
};

/* Every descriptor of one open file must be among them, or none. They are sorted by process. */
int image_edit_descriptors(int folder, const struct descriptor_edit *edits, size_t count,
                           unsigned slot_count);

/* The key for rpc_inherit(). */
struct short_text slot_key(unsigned slot);

/* Where a new PID namespace must start counting, for criu's own pid to be none of the image's. */
int image_edit_last_pid(int folder, pid_t *ret_pid);

/* Adds to the object, as keys, the inodes of the Unix sockets that are connected to one outside the
 * image. A datagram socket with a name of its own is left out, since CRIU connects that again. */
int image_edit_list_connections(int folder, json_t *inodes);

/* Fails if a restore would send datagrams to a path. In root's restore they would be from root,
 * and the path could lead to any service by then. Also fails if it would send a file, which CRIU
 * opens with its capabilities, and which no check of a copy's descriptors sees. */
int image_edit_check_queues(int folder);

/* Fails unless each memfd in the image is allowed, going by its owner, inode and mode. */
int image_edit_check_memfds(int folder, bool (*is_allowed)(void *context, const struct stat *memfd),
                            void *context);

#define DRIVERS_SOCKET "cuda-uvmfd-"

/* The driver listens on an abstract socket that is named after the PID namespace and the pid. This
 * gives it the copy's namespace, so that no two copies want one name. */
int image_edit_driver_socket(int folder, uint64_t namespace);

/* Has criu restore the tree in a PID namespace below its own, as a root that was pid 1 needs. */
int image_edit_new_pid_namespace(int folder);

/* Takes a stream out of every epoll set, since what replaces it cannot be polled. */
int image_edit_stop_polling(int folder, uint64_t inode);

/* Keeps CRIU from comparing sizes and modes, as snapctl has compared the files. `ends` has the new
 * size of some, by key. A descriptor that wrote at the old end of one goes on at the new. */
int image_edit_file_ends(int folder, const json_t *ends);

/* Binds each socket where the moves say. A port moves by its number, whatever its host. */
int image_edit_move_sockets(int folder, const struct address_moves *moves);

/* Visits the path of each inotify watch; NULL if CRIU found none. */
int image_edit_each_watch(int folder, int (*visit)(void *context, const char *path), void *context);
