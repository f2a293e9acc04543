/* Lets a restore read a dump while it is pulled. The pull runs on a thread of its own, and goes on
 * after the restore until the dump is in the store. */
#pragma once

#include <semaphore.h>

#include "tools/snapctl/process/restore.h"
#include "tools/snapctl/remote/pull.h"

/* Start from STREAM_CLOSED, prepare `remote` and set `store_path`. Do not move it. */
struct stream {
    struct dump_source source;
    struct remote remote;
    const char *store_path;

    struct store *store; /* NULL unless the remote has been listed */
    struct snapshot_info info;
    struct name name; /* as the remote has it; the store gets it with its snapshot */
    struct pull *pull;
    pthread_t thread;
    bool is_running, is_cancelled;
    sem_t unread; /* posted when the restore has done with what has arrived */
};

#define STREAM_CLOSED ((struct stream){.source = stream_source, .remote = REMOTE_CLOSED})
#define AUTO_STREAM CLEANUP(stream_close)

extern const struct dump_source stream_source;

/* store_list() for the remote, to choose what `name` means. */
int stream_list(struct stream *stream, const char *name,
                void (*on_damage)(const char *id, void *context), void *context,
                struct snapshot_info **ret_infos, size_t *ret_count);

/* The dump that the name means there. */
int stream_find(struct stream *stream, const char *name, struct snapshot_info *ret_info);

/* Lets go of the remote and the store. The next use lists the remote again. */
void stream_hang_up(struct stream *stream);

void stream_close(struct stream *stream);
