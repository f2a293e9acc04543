#include "tools/snapctl/process/restore.h"

#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/own_thread.h"
#include "tools/snapctl/base/phases.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/client/reach.h"
#include "tools/snapctl/criu/confinement.h"
#include "tools/snapctl/criu/image_credentials.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/criu/image_store.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/gpu/cufile.h"
#include "tools/snapctl/process/caller_rights.h"
#include "tools/snapctl/process/compatibility.h"
#include "tools/snapctl/process/databases.h"
#include "tools/snapctl/process/descriptors.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/process/mounts.h"
#include "tools/snapctl/process/reseed.h"
#include "tools/snapctl/process/shared_memory.h"
#include "tools/snapctl/snapshot/metadata.h"

struct restore {
    struct copy *copy;
    struct snapshot *snapshot;
    json_t *metadata, *image;
    json_t *callers_mounts; /* in the form of metadata; NULL without a caller */
    pid_t root;             /* as it knew itself */
    struct files files;
    struct listeners listeners;
    struct init_surroundings surroundings;
    struct loader *loader;
    bool is_admitted, changes_files;
    struct tmpdir tmpdir;
    struct rpc_session session;
    struct lazy_pages *lazy_pages;
    struct streams streams;
    struct phases phases;
};

static void restore_free(struct restore *restore) {
    lazy_pages_free(&restore->lazy_pages);
    rpc_close(&restore->session);
    loader_close(&restore->loader);
    tmpdir_close(&restore->tmpdir);
    files_free(&restore->files);
    listeners_free(&restore->listeners);
    close_pointed(&restore->surroundings.mount_namespace);
    close_pointed(&restore->surroundings.claim);
    json_decref(restore->metadata);
    json_decref(restore->callers_mounts);
    snapshot_close(restore->snapshot);
    free(restore->streams.output);
}

int restore_open_store(const char *path, struct store **store) {
    if (criu_is_agents())
        return store_open(path, STORE_READ, store);
    TRY(criu_check_privilege());
    TRY(store_open(path, STORE_READ, store));
    if (!store_is_owned_by(*store, geteuid()))
        return fail(OUTCOME_REFUSED,
                    "%s belongs to another user, who could make a snapshot run anything as root; "
                    "restore only from a store that root owns, to which `snapctl push` and `pull` "
                    "can copy it",
                    path);
    return 0;
}

static int open_snapshot(struct restore *restore, const char *path, const char *id) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    if (restore->copy->source)
        TRY(restore->copy->source->open(restore->copy->source, id, &restore->snapshot));
    TRY(restore_open_store(path, &store));
    if (!restore->snapshot)
        TRY(snapshot_open(store, id, &restore->snapshot));
    restore->streams.snapshot = restore->snapshot;
    restore->copy->info = *snapshot_info(restore->snapshot);
    TRY(metadata_load(restore->snapshot, &restore->metadata));
    return metadata_unpack(restore->metadata, "the process", "{si so}", "pid", &restore->root,
                           "image", &restore->image);
}

static bool is_for_a_user(const struct restore *restore) {
    return caller || json_is_true(json_object_get(restore->metadata, "has_other_users"));
}

/* A socket that root had bound is root's to bind where `--port` moves it, too. */
static int fit_to_user(const struct restore *restore) {
    const json_t *bound = json_object_get(restore->metadata, "bound_by_root");
    const struct listeners *listeners = &restore->listeners;
    AUTO_JSON json_t *paths = json_array();
    for (size_t i = 0; i < json_array_size(bound); i++) {
        AUTO_FREE char *path = path_from_json(json_array_get(bound, i));
        const char *now = path;
        for (const struct listener *it = listeners->items; path && it < listeners_end(listeners);
             it++)
            if (it->new_path && strcmp(it->name, path) == 0)
                now = it->new_path;
        json_add(paths, json_string_nocheck(now));
    }
    struct root_steps steps = {
        .binds_anywhere = !bound,
        .needs_sticky = !json_is_false(json_object_get(restore->metadata, "needs_sticky")),
    };
    return image_fit_to_user(restore->tmpdir.fd, caller, steps, paths);
}

/* This changes nothing outside the temporary folder, and overlaps with the driver's start. */
static int prepare(struct restore *restore, bool lazy) {
    TRY(tmpdir_open(&restore->tmpdir, criu_image_bytes(restore->image)));
    TRY(criu_image_unpack(restore->snapshot, restore->image, restore->tmpdir.fd, lazy));
    return is_for_a_user(restore) ? fit_to_user(restore) : 0;
}

static int admit(struct restore *restore) {
    const struct copy *copy = restore->copy;
    TRY(loader_admit(restore->loader));
    if (!restore->is_admitted && copy->confirm)
        TRY(copy->confirm(copy->context));
    restore->is_admitted = true;
    return 0;
}

static int restore_mounts_and_files(void *context) {
    struct restore *restore = context;
    TRY(mounts_unshare(&restore->surroundings.mount_namespace));
    TRY(shared_memory_restore(restore->copy->info.id, &restore->files,
                              &restore->surroundings.claim));
    TRY(listeners_restore(restore->metadata, &restore->listeners, restore->tmpdir.fd));
    TRY(files_put_back(restore->snapshot, &restore->files, restore->streams.is_new_instance));
    TRY(mounts_restore(restore->metadata));
    return files_restore(restore->snapshot, &restore->files, &restore->session, restore->tmpdir.fd);
}

static int restore_descriptors(void *context) {
    struct restore *restore = context;
    return descriptors_restore(restore->metadata, &restore->streams, restore->loader,
                               &restore->session, restore->tmpdir.fd);
}

/* The copy's /proc is new, and must hide what the caller's does. */
static int finish_mounts(void *context) {
    struct restore *restore = context;
    int mounts = restore->surroundings.mount_namespace;
    TRY(mounts_copy_proc(mounts));
    TRY(mounts_finish(restore->metadata, mounts));
    databases_find_moves(&restore->files);
    return caller ? mounts_finish(restore->callers_mounts, mounts) : 0;
}

/* For work that changes its thread's mount namespace. */
static int run_apart(int (*work)(void *context), struct restore *restore) {
    return caller ? as_caller(work, restore) : run_on_own_thread(work, restore);
}

static int on_complete(void *context) {
    struct restore *restore = context;
    TRY(admit(restore));
    TRY(run_apart(finish_mounts, restore));
    if (restore->lazy_pages)
        TRY(lazy_pages_finish(restore->lazy_pages));
    TRY(init_find_root(&restore->copy->init, restore->root, &restore->copy->pid));
    TRY(rights_check_copy(restore->copy->init.pid, restore->copy->pid));
    TRY(databases_announce_moves(&restore->files, restore->copy->pid));
    TRY(listeners_finish(&restore->listeners, restore->copy->pid));
    listener_addresses_of(&restore->listeners, /* a caller may not look into the init */
                          caller ? restore->copy->pid : restore->copy->init.pid,
                          &restore->copy->listeners);
    return reseed_copy(restore->copy->pid, restore->streams.is_new_instance);
}

static int on_forked(void *context) {
    const struct restore *restore = context;
    if (is_for_a_user(restore) && faccessat(restore->tmpdir.fd, USERS_FILE, F_OK, 0) == 0)
        return fail(OUTCOME_FAILED, "CRIU has not loaded the plugin that confines it");
    return restore->root == 1 ? init_mount_inner_proc(&restore->copy->init) : 0;
}

static int on_idle(void *context) {
    struct restore *restore = context;
    TRY(admit(restore));
    return init_check_locks(&restore->copy->init);
}

static int run_criu(struct restore *restore, bool lazy) {
    struct rpc_session *session = &restore->session;
    struct init *init = &restore->copy->init;
    int folder = restore->tmpdir.fd;
    TRY(rpc_open(session, folder));
    if (is_for_a_user(restore))
        TRY(rpc_guard_restore(session));
    TRY(run_apart(restore_mounts_and_files, restore));
    if (caller)
        TRY(rpc_confine_to_mounts(session, restore->surroundings.mount_namespace));
    TRY(as_caller(restore_descriptors, restore));
    TRY(init_start(init, session, folder, restore->root, &restore->surroundings));
    TRY(image_edit_driver_socket(folder, process_namespace(init->pid, "pid")));
    if (lazy)
        TRY(lazy_pages_start(restore->snapshot, restore->image, folder, &restore->lazy_pages));
    if (caller) {
        TRY(rpc_share_folder(folder));
        TRY(init_await_confined(init));
    }
    TRY(rpc_ask_restore(session, lazy));
    return rpc_serve(session, &(struct hooks){restore, NULL, on_complete, on_idle, on_forked});
}

static int look_at_files(void *context) {
    struct restore *restore = context;
    restore->changes_files = !files_are_in_place(&restore->files);
    return 0;
}

static int remove_output(void *streams) {
    (void)unlink(((struct streams *)streams)->output);
    return 0;
}

static int start(struct restore *restore, struct loader_options options) {
    struct copy *copy = restore->copy;
    bool lazy = lazy_pages_is_possible();
    options.snapshot = restore->snapshot;
    options.metadata = restore->metadata;
    snapshot_set_reading(restore->snapshot, options.reading);
    if (copy->accept)
        TRY(copy->accept(&options, copy->context));
    restore->streams.is_new_instance = options.is_new_instance;
    restore->surroundings.store = options.dump_store;
    restore->surroundings.tag = options.dump_tag;
    if (caller) {
        TRY(caller_use_mounts_of(caller->pid, false));
        mounts_dump(caller->pid, restore->callers_mounts = json_object());
        TRY(caller_check_alive(caller));
    }
    phases_end(&restore->phases, "open");
    TRY(compatibility_check_resources(&options, &restore->files, &restore->loader));
    TRY(listeners_prepare(restore->metadata, options.ports, options.port_count,
                          &restore->listeners));
    TRY(prepare(restore, lazy));
    TRY(as_caller(look_at_files, restore));
    /* Starting the driver takes a tenth of a second or more, and CRIU goes ahead meanwhile, unless
     * a refusal would then leave something changed. */
    if (restore->changes_files)
        TRY(admit(restore));
    phases_end(&restore->phases, "prepare");
    int result = run_criu(restore, lazy);
    if (result < 0) { /* the GPU's refusal, if there is one, says more */
        KEEPING_FAILURE(TRY(loader_admit(restore->loader)));
        return result;
    }
    phases_end(&restore->phases, "criu");
    TRY(loader_hand_over(restore->loader));
    phases_end(&restore->phases, "hand_over");
    copy->io_path = loader_report(restore->loader, copy->phases, &copy->cufile_bytes);
    return 0;
}

int restore_copy(const char *store, const char *id, struct loader_options options, bool foreground,
                 struct copy *copy) {
    AUTO_CLOSE __attribute__((unused)) int announcement = reach_announce_restore();
    copy->phases = json_object();
    struct restore restore = {
        .copy = copy,
        .tmpdir = TMPDIR_INIT,
        .session = RPC_SESSION_INIT,
        .surroundings = {.mount_namespace = -1, .claim = -1},
        .streams = {.foreground = foreground},
        .phases = phases_start(copy->phases),
    };
    gpus_prepare();
    cufile_prepare();
    descriptors_raise_limit();
    options.store = copy->source ? NULL : store;
    int result = open_snapshot(&restore, store, id);
    if (result == 0)
        result = start(&restore, options);
    if (result < 0)
        init_close(&copy->init);
    if (result < 0 && copy->source)
        copy->source->cancel(copy->source);
    if (result < 0 && restore.streams.made_output)
        KEEPING_FAILURE((void)as_caller(remove_output, &restore.streams));
    copy->output = TAKE(restore.streams.output);
    KEEPING_FAILURE(restore_free(&restore));
    cufile_unprepare();
    if (result == -OUTCOME_REFUSED)
        return fail(OUTCOME_REFUSED, "cannot restore %s: %s", id, failure_text());
    return result;
}

void copy_close(struct copy *copy) {
    init_close(&copy->init);
    if (copy->source)
        KEEPING_FAILURE(copy->source->finish(copy->source));
    free(copy->output);
    listener_addresses_free(&copy->listeners);
    json_decref(copy->phases);
}
