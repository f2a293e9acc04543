#include "tools/snapctl/process/descriptors_dump.h"

#include <linux/kcmp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/connections_dump.h"
#include "tools/snapctl/snapshot/metadata.h"

#define NO_STREAM (-1)

static bool is_same_opening(const struct file_ref *a, const struct file_ref *b) {
    return file_refs_are_of_one_file(a, b) &&
           syscall(SYS_kcmp, a->process->pid, b->process->pid, KCMP_FILE, a->fd, b->fd) == 0;
}

static bool is_terminal(const struct file_ref *file_ref) {
    return S_ISCHR(file_ref->status.stx_mode) &&
           (text_starts_with(file_ref->target, "/dev/pts/") ||
            text_starts_with(file_ref->target, "/dev/tty") ||
            strcmp(file_ref->target, "/dev/console") == 0) &&
           !strstr(file_ref->target, "ptmx");
}

static bool has_both_ends(const struct tree *tree, const struct file_ref *pipe) {
    for (const struct file_ref *other = tree->file_refs; other < tree_end(tree); other++)
        if (file_refs_are_of_one_file(pipe, other) && other->writable != pipe->writable)
            return true;
    return false;
}

/* The root's descriptor, if that leads out. An input file or a named pipe is CRIU's to reopen. */
static const struct file_ref *standard_stream(const struct tree *tree, int fd) {
    const struct file_ref *file_ref = tree->file_refs;
    while (file_ref < tree_end(tree) && file_ref->fd >= 0 && file_ref->fd < fd)
        file_ref++;
    if (file_ref == tree_end(tree) || file_ref->fd != fd)
        return NULL;
    mode_t mode = file_ref->status.stx_mode;
    if (S_ISFIFO(mode))
        return file_ref->target[0] == '/' || has_both_ends(tree, file_ref) ? NULL : file_ref;
    return S_ISREG(mode) && fd == STDIN_FILENO ? NULL : file_ref;
}

static bool is_stream(const struct tree *tree, const struct file_ref *file_ref, int stream) {
    const struct file_ref *root = standard_stream(tree, stream);
    if (!root)
        return false;
    if (is_terminal(root))
        return file_refs_are_of_one_file(file_ref, root) ||
               strcmp(file_ref->target, "/dev/tty") == 0;
    return S_ISFIFO(root->status.stx_mode) ? file_refs_are_of_one_file(file_ref, root)
                                           : is_same_opening(file_ref, root);
}

/* Several streams may be one file. A descriptor then goes by its own number, or else as output. */
static int stream_of(const struct tree *tree, const struct file_ref *file_ref) {
    if (file_ref->fd < 0)
        return NO_STREAM;
    const int candidates[] = {MIN(file_ref->fd, STDERR_FILENO), STDOUT_FILENO, STDERR_FILENO,
                              STDIN_FILENO};
    for (size_t i = file_ref->fd > STDERR_FILENO; i < COUNT_OF(candidates); i++)
        if (is_stream(tree, file_ref, candidates[i]))
            return candidates[i];
    return NO_STREAM;
}

static bool is_named_output(const struct file_ref *file_ref) {
    return file_ref->fd >= 0 && file_ref->writable && !file_ref->deleted &&
           file_ref_is_plain_file(file_ref);
}

static bool is_log(const struct file_ref *file_ref) {
    return is_named_output(file_ref) && file_ref_info(file_ref, "flags:") & O_APPEND;
}

bool streams_reopen(const struct file_ref *file_ref) {
    return is_named_output(file_ref) && (!file_ref->readable || is_log(file_ref));
}

static const struct member *lifeline_owner(const struct job *job, const struct file_ref *file_ref) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        if (member->process.pid == file_ref->process->pid &&
            member->reply.report.lifeline_fd == file_ref->fd)
            return member;
    return NULL;
}

/* A child that was forked during the dump has it too. */
static bool is_store_folder(const struct tree *tree, const struct job *job,
                            const struct file_ref *file_ref) {
    if (file_ref->fd < 0 || !S_ISDIR(file_ref->status.stx_mode))
        return false;
    for (const struct file_ref *other = tree->file_refs; other < tree_end(tree); other++)
        for (const struct member *member = job->members; member < job_end(job); member++)
            if (member->process.pid == other->process->pid &&
                member->reply.report.store_fd == other->fd && is_same_opening(file_ref, other))
                return true;
    return false;
}

static bool is_foreign_null(const struct file_ref *file_ref) {
    return file_ref->fd >= 0 && file_ref->foreign && strcmp(file_ref->target, "/dev/null") == 0;
}

bool streams_claim(const struct tree *tree, const struct job *job,
                   const struct file_ref *file_ref) {
    return is_store_folder(tree, job, file_ref) || stream_of(tree, file_ref) != NO_STREAM ||
           (is_log(file_ref) && !file_ref->readable);
}

/* CRIU would look for each of these by its name, and might not find it. */
static bool is_external_file(const struct tree *tree, const struct job *job,
                             const struct file_ref *file_ref) {
    if (file_ref_is_plain_file(file_ref))
        return file_ref->deleted || file_ref->foreign;
    if (S_ISCHR(file_ref->status.stx_mode))
        return file_ref_is_gpu_device(file_ref) || is_foreign_null(file_ref) ||
               (file_ref->foreign && stream_of(tree, file_ref) != NO_STREAM);
    return is_store_folder(tree, job, file_ref);
}

/* CRIU takes any Unix socket whose peer is in the tree as it would have anyway. */
void streams_list_externals(const struct tree *tree, const struct job *job, json_t *externals) {
    for (const struct file_ref *file_ref = tree->file_refs; file_ref < tree_end(tree); file_ref++) {
        if (S_ISSOCK(file_ref->status.stx_mode))
            json_add(externals, json_sprintf("unix[%llu]", file_ref->status.stx_ino));
        else if (is_external_file(tree, job, file_ref))
            json_add(externals, json_string(file_ref_key(file_ref).text));
    }
}

struct wiring {
    const struct tree *tree;
    const struct job *job;
    json_t *slots;
    json_t *connected; /* the inodes of sockets with a peer outside */
    json_t *links;
    const struct file_ref **firsts; /* for each slot */
};

static json_t *file_slot(const struct file_ref *file_ref, json_t *slot) {
    json_put(slot, "path", path_json(file_ref->target));
    json_put(slot, "mode", json_count(file_ref->status.stx_mode & ACCESSPERMS));
    owner_describe(file_ref->process, &file_ref->status, slot);
    return slot;
}

static json_t *describe_stream(const struct wiring *wiring, int stream) {
    const struct file_ref *root = standard_stream(wiring->tree, stream);
    json_t *slot = json_pack("{sssisosb}", "kind", "standard", "fd", stream, "inode",
                             json_count(root->status.stx_ino), "discarded",
                             strcmp(root->target, "/dev/null") == 0);
    return is_named_output(root) ? file_slot(root, slot) : slot;
}

/* NULL for a descriptor that CRIU restores. It would refuse an output file that has since grown. */
static json_t *describe(const struct wiring *wiring, const struct file_ref *file_ref) {
    const struct member *member = lifeline_owner(wiring->job, file_ref);
    if (member)
        return json_pack("{sssi}", "kind", "lifeline", "member",
                         (int)(member - wiring->job->members));
    if (is_store_folder(wiring->tree, wiring->job, file_ref))
        return json_pack("{ss}", "kind", "nothing");
    if (file_ref_is_gpu_device(file_ref))
        return file_slot(file_ref, json_pack("{ssso}", "kind", "device", "flags",
                                             json_count(file_ref_info(file_ref, "flags:"))));
    int stream = stream_of(wiring->tree, file_ref);
    if (stream != NO_STREAM)
        return describe_stream(wiring, stream);
    if (is_foreign_null(file_ref))
        return json_pack("{ss}", "kind", "nothing");
    if (streams_reopen(file_ref))
        return file_slot(file_ref,
                         json_pack("{sssbsoso}", "kind", is_log(file_ref) ? "log" : "output",
                                   "readable", file_ref->readable, "offset",
                                   json_count(file_ref_info(file_ref, "pos:")), "size",
                                   json_count(file_ref->status.stx_size)));
    if (S_ISSOCK(file_ref->status.stx_mode) &&
        json_object_get(wiring->connected, number_text(file_ref->status.stx_ino).text))
        return json_pack("{sssisb}", "kind", "closed", "type",
                         file_ref_socket_option(file_ref, SO_TYPE), "nonblocking",
                         (file_ref_info(file_ref, "flags:") & O_NONBLOCK) != 0);
    json_t *link = json_object_get(wiring->links, number_text(file_ref->status.stx_ino).text);
    return S_ISSOCK(file_ref->status.stx_mode) ? json_incref(link) : NULL;
}

/* Takes over the description. */
static unsigned find_slot(struct wiring *wiring, const struct file_ref *file_ref, json_t *slot) {
    AUTO_JSON json_t *owned = slot;
    size_t count = json_array_size(wiring->slots);
    for (size_t i = 0; i < count; i++)
        if (json_equal(json_array_get(wiring->slots, i), slot) &&
            (json_object_get(slot, "fd") || file_ref->fd == HELD_AS_MAPPING ||
             is_same_opening(wiring->firsts[i], file_ref)))
            return (unsigned)i;
    wiring->firsts[count] = file_ref;
    json_add(wiring->slots, TAKE(owned));
    return (unsigned)count;
}

int streams_rewire(const struct tree *tree, const struct job *job, struct store_writer *writer,
                   int folder, json_t **ret_section) {
    AUTO_JSON json_t *connected = json_object(), *links = json_object();
    AUTO_FREE const struct file_ref **firsts = allocate(tree->count, sizeof *firsts);
    AUTO_FREE struct rewiring *rewirings = allocate(tree->count, sizeof *rewirings);
    struct wiring wiring = {tree, job, *ret_section = json_array(), connected, links, firsts};
    TRY(links_describe(tree, writer, links));
    TRY(rewire_list_connections(folder, connected));
    size_t count = 0;
    for (const struct file_ref *file_ref = tree->file_refs; file_ref < tree_end(tree); file_ref++) {
        if (file_ref->fd == HELD_AS_MAPPING && file_ref_is_gpu_device(file_ref))
            (void)find_slot(
                &wiring, file_ref,
                json_pack("{ssss}", "kind", "zeros", "key", file_ref_key(file_ref).text));
        json_t *slot = file_ref->fd < 0 ? NULL : describe(&wiring, file_ref);
        if (slot)
            rewirings[count++] = (struct rewiring){file_ref->process->inner_pid, file_ref->fd,
                                                   find_slot(&wiring, file_ref, slot)};
    }
    return rewire_image(folder, rewirings, count, (unsigned)json_array_size(wiring.slots));
}
