#include "tools/snapctl/remote/stream.h"

#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/gpu/restore_queue.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/open.h"

#define SIGNAL_GRACE_MS 1000

static int connect_once(struct stream *stream) {
    if (stream->store)
        return 0;
    int result = store_open(stream->store_path, STORE_WRITE, &stream->store);
    if (result == 0)
        result = remote_open(&stream->remote, stream->store_path, NULL);
    if (result < 0)
        KEEPING_FAILURE(stream_hang_up(stream));
    return result;
}

void stream_hang_up(struct stream *stream) {
    pull_free(TAKE(stream->pull));
    store_close(TAKE(stream->store));
    remote_hang_up(&stream->remote);
}

int stream_list(struct stream *stream, const char *name,
                void (*on_damage)(const char *id, void *context), void *context,
                struct snapshot_info **ret_infos, size_t *ret_count) {
    TRY(connect_once(stream));
    TRY(name_read(stream->remote.listed, name, &stream->name));
    return store_list(stream->remote.listed, on_damage, context, ret_infos, ret_count);
}

int stream_find(struct stream *stream, const char *name, struct snapshot_info *ret_info) {
    TRY(connect_once(stream));
    struct store *listed = stream->remote.listed;
    if (!stream->remote.file_count)
        return fail(OUTCOME_MISSING, "nothing has been pushed to %s; check its name",
                    stream->remote.address.name);
    TRY(name_read(listed, name, &stream->name));
    if (metadata_find_newest(listed, strcmp(name, "latest") ? name : NULL, ret_info) < 0)
        TRY(stored_resolve_remote(listed, name, ret_info));
    if (ret_info->kind != SNAPSHOT_PROCESS)
        return fail(
            OUTCOME_USAGE,
            "snapshot %s holds GPU state, and no process to start; `snapctl pull` fetches it",
            ret_info->id);
    return 0;
}

/* A restore that a signal has cut off from its packs soon fails, and then we can tidy up. But it
 * may be waiting for something else, such as its turn. */
static void await_unread(struct stream *stream) {
    for (;;) {
        bool is_interrupted = staging_check_interruption() < 0;
        struct timespec until = realtime_after_ms(SIGNAL_GRACE_MS);
        if (sem_timedwait(&stream->unread, &until) == 0)
            return;
        if (is_interrupted)
            staging_release_signals();
    }
}

static void keep_name(struct stream *stream) {
    if (pull_name(stream->store, stream->name, stream->info.id) < 0)
        print_warning("the name '%s' is not kept in the store: %s", stream->name.text,
                      failure_text());
}

static void *run(void *context) {
    struct stream *stream = context;
    int result = pull_run(stream->pull);
    if (result == 0)
        keep_name(stream);
    AUTO_FREE char *cause = must(strdup(failure_text()));
    await_unread(stream);
    if (result < 0 && !stream->is_cancelled)
        print_warning("snapshot %s is not kept in the store: %s", stream->info.id, cause);
    stream_hang_up(stream);
    return NULL;
}

/* Other restores wait for ours, and rclone's own timeout tells whether that is stuck. */
static void renew_turn(void) {
    restore_queue_renew(ADMISSION_FILE);
}

static int read_arrived(void *context, struct hash hash, size_t size, struct packed *chunk) {
    const struct stream *stream = context;
    return pull_read(stream->pull, hash, size, chunk, renew_turn);
}

static void on_close(void *context) {
    struct stream *stream = context;
    (void)sem_post(&stream->unread);
}

static int start(struct stream *stream, struct snapshot **ret_snapshot) {
    (void)sem_init(&stream->unread, 0, 0);
    stream->is_cancelled = false;
    TRY(pull_preview(stream->pull, (struct chunk_supplier){read_arrived, on_close, stream},
                     ret_snapshot));
    TRY(thread_start(&stream->thread, run, stream));
    stream->is_running = true;
    return 0;
}

static int open_dump(struct dump_source *source, const char *id, struct snapshot **ret_snapshot) {
    struct stream *stream = (struct stream *)source;
    TRY(criu_check_privilege()); /* before anything is fetched */
    TRY(connect_once(stream));
    int result = store_find(stream->remote.listed, id, &stream->info);
    if (result == 0)
        result = pull_begin(&stream->remote, stream->store, stream->store_path, NULL, &stream->info,
                            &stream->pull);
    if (result == 0 && !pull_is_cramped(stream->pull))
        return start(stream, ret_snapshot);
    if (result == 0)
        result = pull_run(stream->pull);
    if (result >= 0)
        keep_name(stream);
    KEEPING_FAILURE(stream_hang_up(stream));
    return MIN(result, 0);
}

static void cancel(struct dump_source *source) {
    struct stream *stream = (struct stream *)source;
    stream->is_cancelled = true;
    stream->remote.rclone.is_cancelled = true;
}

static void finish(struct dump_source *source) {
    struct stream *stream = (struct stream *)source;
    if (stream->is_running)
        pthread_join(stream->thread, NULL);
    stream->is_running = false;
    stream_hang_up(stream);
}

const struct dump_source stream_source = {open_dump, cancel, finish};

void stream_close(struct stream *stream) {
    KEEPING_FAILURE(finish(&stream->source); remote_close(&stream->remote));
}
