#include "tools/snapctl/process/dump.h"

#include <linux/magic.h>
#include <poll.h>
#include <signal.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "common/store/manifest.h"
#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/phases.h"
#include "tools/snapctl/base/progress.h"
#include "tools/snapctl/base/tmpdir.h"
#include "tools/snapctl/criu/image_credentials.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/criu/image_store.h"
#include "tools/snapctl/criu/probe.h"
#include "tools/snapctl/criu/rpc.h"
#include "tools/snapctl/criu/shared_pages.h"
#include "tools/snapctl/process/caller_rights.h"
#include "tools/snapctl/process/connections.h"
#include "tools/snapctl/process/descriptor_limit.h"
#include "tools/snapctl/process/descriptors.h"
#include "tools/snapctl/process/files.h"
#include "tools/snapctl/process/gpu_state.h"
#include "tools/snapctl/process/host.h"
#include "tools/snapctl/process/listeners.h"
#include "tools/snapctl/process/mounts.h"
#include "tools/snapctl/process/nvml_close.h"
#include "tools/snapctl/process/preflight.h"
#include "tools/snapctl/process/start_record.h"
#include "tools/snapctl/snapshot/metadata.h"
#include "tools/snapctl/snapshot/reread_files.h"
#include "tools/snapctl/snapshot/retention.h"

#define ENDING_MS 5000

struct dump {
    const struct dump_options *options;
    struct dumped *dumped;
    struct members members;
    struct tree tree;
    struct nvml_locks nvml_locks;
    struct tmpdir tmpdir;
    struct rpc_session session;
    struct store_writer *writer;
    struct reread_files reread;
    uint64_t keep; /* unless 0, retention will drop earlier dumps */
    json_t *metadata, *shared_mappings;
    json_t *externals; /* borrowed, while the tree is frozen */
    struct phases phases;
};

static void dump_free(struct dump *dump) {
    KEEPING_FAILURE(rpc_close(&dump->session); store_writer_free(dump->writer));
    progress_clear();
    nvml_release(&dump->nvml_locks);
    KEEPING_FAILURE(members_close(&dump->members));
    tmpdir_close(&dump->tmpdir);
    tree_free(&dump->tree);
    free(dump->reread.blobs);
    json_decref(dump->metadata);
    json_decref(dump->shared_mappings);
}

static bool has_other_users(const struct tree *tree) {
    bool found = false;
    for (size_t i = 0; i < tree->processes.count; i++)
        found |= tree->processes.items[i].uid != 0;
    return found;
}

/* For the paths that CRIU opens in root's restore: see criu/plugin/user_calls.c. */
static bool needs_sticky(const struct tree *tree, const struct job *job) {
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if ((S_ISDIR(ref->status.stx_mode) || S_ISFIFO(ref->status.stx_mode)) &&
            *ref->target == '/' && !ref->deleted && !descriptors_replaces(tree, job, ref) &&
            owner_needs_sticky(ref->process, ref->target, file_ref_rights(ref)))
            return true;
    return false;
}

static int check_includes(void *context) {
    const struct dump *dump = context;
    return files_check_includes(dump->dumped->root, dump->options);
}

static int prepare_files(void *context) {
    const struct dump *dump = context;
    files_prepare(&dump->tree, dump->members.store);
    return 0;
}

static int check(struct dump *dump) {
    const struct dump_options *options = dump->options;
    struct request *request = &dump->members.job.request;
    COPY_TEXT(request->store, options->request.store);
    COPY_TEXT(request->tag, options->request.tag);
    COPY_TEXT(request->engine, options->request.engine);
    request->saving = options->request.saving;
    request->verify = true; /* a dump takes nothing on trust */
    struct process root;
    char version[32];
    TRY(process_read(dump->dumped->root, &root));
    TRY(caller_use_mounts_of(root.pid, true));
    TRY(rights_check_process(root.pid, root.pid));
    if (root.pid == 1 && !options->leave_running)
        return fail(
            OUTCOME_REFUSED,
            "pid 1 cannot be ended from within its container; use --leave-running, or start "
            "it with `snapctl run --restore TAG COMMAND` or `docker run --init`");
    TRY(criu_probe(version));
    TRY(members_check(&dump->members, root.pid));
    COPY_TEXT(dump->dumped->store, request->store);
    TRY(as_caller(check_includes, dump));
    TRY(tree_read(root.pid, &dump->tree));
    return preflight_check(&dump->tree, &dump->members.job, false);
}

/* Reading files and starting the driver overlap with the transfer. */
static int park_part(void *context, unsigned part) {
    struct dump *dump = context;
    if (part == 0)
        return members_park(&dump->members);
    if (part == 1)
        return host_dump(dump->metadata);
    return dump->options->leave_running ? 0 : as_caller(prepare_files, dump);
}

/* CRIU drops a forked child's private page if it finds the same in the file, which must be full. */
static bool is_also_mapped_privately(const struct tree *tree, const struct file_ref *ref) {
    for (const struct file_ref *other = tree->refs; other < tree_end(tree); other++)
        if (other->fd == HELD_AS_MAPPING && !other->shared && file_refs_are_of_one_file(ref, other))
            return true;
    return false;
}

/* One that is sealed against writes is left to CRIU, which fills it before it seals it. */
static void note_shared_mappings(const struct tree *tree, json_t *mappings) {
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++)
        if (ref->shared && ref->deleted && !file_ref_is_plain_file(ref) &&
            file_ref_magic(ref) == TMPFS_MAGIC && !(file_ref_seals(ref) & F_SEAL_FUTURE_WRITE) &&
            !is_also_mapped_privately(tree, ref))
            shared_pages_note(mappings, ref->status.stx_ino, ref->process->inner_pid,
                              strtoull(strrchr(ref->link, '/') + 1, NULL, 16));
}

static int dump_files_and_listeners(void *context) {
    struct dump *dump = context;
    TRY(files_dump(dump->options, &dump->tree, &dump->members.job, dump->writer, dump->externals,
                   dump->metadata));
    return listeners_dump(&dump->tree, dump->options->ready_port, dump->metadata);
}

static int on_frozen(void *context, json_t *externals) {
    struct dump *dump = context;
    phases_end(&dump->phases, "freeze");
    tree_free(&dump->tree);
    TRY(tree_read(dump->dumped->root, &dump->tree));
    TRY(preflight_check(&dump->tree, &dump->members.job, true));
    descriptors_list_externals(&dump->tree, &dump->members.job, externals);
    json_put(dump->metadata, "has_other_users", json_boolean(has_other_users(&dump->tree)));
    if (has_other_users(&dump->tree))
        json_put(dump->metadata, "needs_sticky",
                 json_boolean(!caller && needs_sticky(&dump->tree, &dump->members.job)));
    locks_dump(&dump->tree, dump->metadata);
    mounts_dump(dump->dumped->root, dump->metadata);
    dump->externals = externals;
    TRY(as_caller(dump_files_and_listeners, dump));
    note_shared_mappings(&dump->tree, dump->shared_mappings);
    phases_end(&dump->phases, "files");
    progress_show_wait("Dumping");
    return 0;
}

static int publish(struct dump *dump) {
    struct snapshot_info *info = &dump->dumped->info;
    progress_show_wait("Storing the image");
    TRY(gpu_dump_contents(&dump->members, dump->writer));
    TRY(criu_image_save(dump->tmpdir.fd, dump->shared_mappings, dump->writer, dump->metadata));
    phases_end(&dump->phases, "image");

    TRY(metadata_save(dump->writer, dump->metadata, &info->metadata));
    if (caller)
        TRY(caller->check_quota());
    progress_show_wait("Waiting for the disk");
    TRY(store_writer_publish(dump->writer, info));
    store_writer_free(TAKE(dump->writer));
    phases_end(&dump->phases, "sync");
    return 0;
}

static int on_watch(void *context, const char *path) {
    const struct dump *dump = context;
    return files_dump_watched(dump->tree.processes.items, path, dump->metadata);
}

static int dump_descriptors(void *context) {
    struct dump *dump = context;
    TRY(descriptors_dump(&dump->tree, &dump->members.job, dump->writer, dump->tmpdir.fd,
                         dump->metadata));
    TRY(descriptor_limit_dump(&dump->tree, dump->metadata));
    return image_edit_each_watch(dump->tmpdir.fd, on_watch, dump);
}

/* CRIU has read it as root, whatever the program could do with it. An agent's CRIU can make only
 * the caller's again. */
static bool may_take_memfd(void *context, const struct stat *memfd) {
    const struct dump *dump = context;
    if (caller)
        return memfd->st_uid == caller->credentials.uid;
    struct stat any = {0}; /* all are on one device */
    (void)fstat(dump->session.log, &any);
    bool found = memfd->st_mode & S_IROTH;
    for (const struct file_ref *ref = dump->tree.refs; ref < tree_end(&dump->tree); ref++) {
        uid_t user = ref->process->uid;
        found |= user != 0 && user == memfd->st_uid;
        found |= (ref->readable || user == 0) && ref->status.stx_ino == memfd->st_ino &&
                 makedev(ref->status.stx_dev_major, ref->status.stx_dev_minor) == any.st_dev;
    }
    return found;
}

/* CRIU ends the tree only after this has returned. One that is to run on need not wait for the
 * disk. */
static int on_complete(void *context) {
    struct dump *dump = context;
    phases_end(&dump->phases, "criu");
    if (has_other_users(&dump->tree)) {
        TRY(image_edit_check_queues(dump->tmpdir.fd));
        TRY(image_edit_check_memfds(dump->tmpdir.fd, may_take_memfd, dump));
    }
    const struct process_list *processes = &dump->tree.processes;
    for (size_t i = 0; i < processes->count; i++)
        if (processes->items[i].uid != 0)
            TRY(image_check_credentials(dump->tmpdir.fd, processes->items[i].pid));
    TRY(as_caller(dump_descriptors, dump));
    if (dump->options->leave_running)
        return 0;
    TRY(publish(dump));
    if (dump->keep) /* a container or a batch job ends with its program, and takes us along */
        dump_retention_apply(dump->dumped->store, &dump->dumped->info, dump->keep);
    connections_abort_on_close(&dump->tree, dump->metadata);
    if (dump->tree.processes.items->inner_pid == 1) /* which ignores criu's signal */
        (void)kill(dump->dumped->root, SIGKILL);
    return 0;
}

/* Unlike the order of their pids, which is the oldest does not change with a restore. */
static struct lineage oldest_lineage(const struct members *members) {
    struct lineage oldest = {0};
    for (size_t i = 0; i < members->job.count; i++) {
        const struct lineage *its =
            &snapshot_manifest(members->parkings[i].stored.snapshot)->lineage;
        if (lineage_is_known(its) &&
            (!lineage_is_known(&oldest) || its->started_ns < oldest.started_ns))
            oldest = *its;
    }
    return oldest;
}

static int dump_start_record(void *context) {
    const struct dump *dump = context;
    return start_record_dump(&dump->tree, dump->options->by_signal, dump->writer, dump->metadata);
}

static int describe(struct dump *dump) {
    const struct process *root = dump->tree.processes.items;
    struct snapshot_info *info = &dump->dumped->info;
    uint64_t deadline_ns = monotonic_ns() + dump->options->timeout_ms * NS_PER_MS;
    TRY(store_writer_new(dump->members.store,
                         &(struct store_writer_options){
                             .durable = true,
                             .reread = true,
                             .outdates = dump->keep,
                             .lineage = dump_lineage(root->pid, oldest_lineage(&dump->members)),
                             .compress = dump->members.job.members->reply.report.compress,
                             .deadline_ns = deadline_ns},
                         &dump->writer));
    TRY(store_writer_trust(dump->writer, dump->reread.id, dump->reread.blobs, dump->reread.count));
    gpu_dump(&dump->members, info, dump->metadata);
    TRY(as_caller(dump_start_record, dump));
    json_put(dump->metadata, "pid", json_count((uint64_t)root->inner_pid));
    json_put(dump->metadata, "pid_namespace", json_count(process_namespace(root->pid, "pid")));
    AUTO_FREE char *command = process_command(root->pid);
    COPY_TEXT(info->command, command);
    info->pid = (uint32_t)root->pid;
    return 0;
}

static uint64_t resident_bytes(const struct process_list *processes) {
    static const char *const keys[] = {"RssAnon:", "RssShmem:", "VmSwap:"};
    uint64_t total = 0;
    for (size_t i = 0; i < processes->count; i++) {
        for (size_t k = 0; k < COUNT_OF(keys); k++) {
            AUTO_FREE char *line = process_find_line(processes->items[i].pid, "status", keys[k]);
            total += line ? strtoull(line + strlen(keys[k]), NULL, 10) * KIB : 0;
        }
    }
    return total;
}

static int run_criu(struct dump *dump) {
    const struct process root = dump->tree.processes.items[0];
    TRY(tmpdir_open(&dump->tmpdir, resident_bytes(&dump->tree.processes)));
    TRY(rpc_open(&dump->session, dump->tmpdir.fd));
    TRY(rpc_start_beside(&dump->session, &root, has_other_users(&dump->tree)));
    TRY(rpc_ask_dump(&dump->session, root.inner_pid, dump->options->leave_running,
                     has_other_users(&dump->tree), dump->options->timeout_ms));
    TRY(describe(dump));
    AUTO_CLOSE int ending = pid_open(root.pid);
    int result =
        rpc_serve(&dump->session, &(struct hooks){dump, on_frozen, on_complete, NULL, NULL});
    /* A container ends with its program, and takes criu along before that can answer. */
    bool published = !dump->writer;
    if (result < 0 && published) {
        KEEPING_FAILURE(rpc_close(&dump->session)); /* pid 1 lasts until criu has been collected */
        return poll(&(struct pollfd){ending, POLLIN, 0}, 1, ENDING_MS) > 0
                   ? 0
                   : fail(-result, "snapshot %s is saved, but the process was not ended: %s",
                          dump->dumped->info.id, failure_text());
    }
    if (result < 0 && poll(&(struct pollfd){ending, POLLIN, 0}, 1, 0) > 0)
        return fail(OUTCOME_MISSING, "process %d ended during its dump", root.pid);
    return result;
}

static int wake_and_publish(struct dump *dump) {
    nvml_release(&dump->nvml_locks);
    int woken = members_wake(&dump->members);
    AUTO_FREE char *cause = must(strdup(failure_text()));
    phases_end(&dump->phases, "wake");
    TRY(publish(dump));
    return woken < 0 ? fail(-woken, "snapshot %s is saved, but the process did not resume: %s",
                            dump->dumped->info.id, cause)
                     : 0;
}

static int take_dump(const struct dump_options *options, struct dumped *dumped,
                     uint64_t *ret_keep) {
    CLEANUP(dump_free)
    struct dump dump = {
        .options = options,
        .dumped = dumped,
        .members.job = job_new(options->timeout_ms),
        .tmpdir = TMPDIR_INIT,
        .session = RPC_SESSION_INIT,
        .metadata = json_object(),
        .shared_mappings = json_object(),
        .phases = phases_start(dumped->phases),
    };
    dumped->root = tree_root(options->root);
    gpus_prepare();
    descriptors_raise_limit();
    TRY(check(&dump));
    if (options->leave_running) { /* reading a cold disk must not lengthen its pause */
        TRY(as_caller(prepare_files, &dump));
        reread_files(dump.members.store, dumped->root, &dump.reread);
    }
    TRY(members_resume(&dump.members));
    phases_end(&dump.phases, "check");

    TRY(run_parallel(3, park_part, &dump));
    *ret_keep = dump_retention_setting(dump.members.job.members->process.pid,
                                       dump.members.parkings->stored.snapshot);
    dump.keep = *ret_keep;
    TRY(nvml_close(&dump.tree, &dump.members.job, &dump.nvml_locks));
    phases_end(&dump.phases, "park");
    if (dumped->phases)
        job_add_phases(&dump.members.job, dumped->phases);
    TRY(run_criu(&dump));
    return options->leave_running ? wake_and_publish(&dump) : 0;
}

int dump_tree(const struct dump_options *options, struct dumped *dumped) {
    uint64_t keep = 0;
    TRY(take_dump(options, dumped, &keep));
    dump_retention_apply(dumped->store, &dumped->info, keep);
    return 0;
}
