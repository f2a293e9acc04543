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

static bool is_same_opening(const struct holding *a, const struct holding *b) {
    return holdings_are_of_one_file(a, b) &&
           syscall(SYS_kcmp, a->process->pid, b->process->pid, KCMP_FILE, a->fd, b->fd) == 0;
}

static bool is_terminal(const struct holding *holding) {
    return S_ISCHR(holding->status.stx_mode) &&
           (text_starts_with(holding->target, "/dev/pts/") ||
            text_starts_with(holding->target, "/dev/tty") ||
            strcmp(holding->target, "/dev/console") == 0) &&
           !strstr(holding->target, "ptmx");
}

static bool has_both_ends(const struct tree *tree, const struct holding *pipe) {
    for (const struct holding *other = tree->holdings; other < tree_end(tree); other++)
        if (holdings_are_of_one_file(pipe, other) && other->writable != pipe->writable)
            return true;
    return false;
}

/* The root's descriptor, if that leads out. An input file or a named pipe is CRIU's to reopen. */
static const struct holding *standard_stream(const struct tree *tree, int fd) {
    const struct holding *holding = tree->holdings;
    while (holding < tree_end(tree) && holding->fd >= 0 && holding->fd < fd)
        holding++;
    if (holding == tree_end(tree) || holding->fd != fd)
        return NULL;
    mode_t mode = holding->status.stx_mode;
    if (S_ISFIFO(mode))
        return holding->target[0] == '/' || has_both_ends(tree, holding) ? NULL : holding;
    return S_ISREG(mode) && fd == STDIN_FILENO ? NULL : holding;
}

static bool is_stream(const struct tree *tree, const struct holding *holding, int stream) {
    const struct holding *root = standard_stream(tree, stream);
    if (!root)
        return false;
    if (is_terminal(root))
        return holdings_are_of_one_file(holding, root) || strcmp(holding->target, "/dev/tty") == 0;
    return S_ISFIFO(root->status.stx_mode) ? holdings_are_of_one_file(holding, root)
                                           : is_same_opening(holding, root);
}

/* Several streams may be one file. A descriptor then goes by its own number, or else as output. */
static int stream_of(const struct tree *tree, const struct holding *holding) {
    if (holding->fd < 0)
        return NO_STREAM;
    const int candidates[] = {MIN(holding->fd, STDERR_FILENO), STDOUT_FILENO, STDERR_FILENO,
                              STDIN_FILENO};
    for (size_t i = holding->fd > STDERR_FILENO; i < COUNT_OF(candidates); i++)
        if (is_stream(tree, holding, candidates[i]))
            return candidates[i];
    return NO_STREAM;
}

static bool is_named_output(const struct holding *holding) {
    return holding->fd >= 0 && holding->writable && !holding->deleted &&
           holding_is_plain_file(holding);
}

static bool is_log(const struct holding *holding) {
    return is_named_output(holding) && holding_info(holding, "flags:") & O_APPEND;
}

bool streams_reopen(const struct holding *holding) {
    return is_named_output(holding) && (!holding->readable || is_log(holding));
}

static const struct member *lifeline_owner(const struct job *job, const struct holding *holding) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        if (member->process.pid == holding->process->pid &&
            member->reply.report.lifeline_fd == holding->fd)
            return member;
    return NULL;
}

/* A child that was forked during the dump has it too. */
static bool is_store_folder(const struct tree *tree, const struct job *job,
                            const struct holding *holding) {
    if (holding->fd < 0 || !S_ISDIR(holding->status.stx_mode))
        return false;
    for (const struct holding *other = tree->holdings; other < tree_end(tree); other++)
        for (const struct member *member = job->members; member < job_end(job); member++)
            if (member->process.pid == other->process->pid &&
                member->reply.report.store_fd == other->fd && is_same_opening(holding, other))
                return true;
    return false;
}

static bool is_foreign_null(const struct holding *holding) {
    return holding->fd >= 0 && holding->foreign && strcmp(holding->target, "/dev/null") == 0;
}

bool streams_claim(const struct tree *tree, const struct job *job, const struct holding *holding) {
    return is_store_folder(tree, job, holding) || stream_of(tree, holding) != NO_STREAM ||
           (is_log(holding) && !holding->readable);
}

/* CRIU would look for each of these by its name, and might not find it. */
static bool is_external_file(const struct tree *tree, const struct job *job,
                             const struct holding *holding) {
    if (holding_is_plain_file(holding))
        return holding->deleted || holding->foreign;
    if (S_ISCHR(holding->status.stx_mode))
        return holding_is_gpu_device(holding) || is_foreign_null(holding) ||
               (holding->foreign && stream_of(tree, holding) != NO_STREAM);
    return is_store_folder(tree, job, holding);
}

/* CRIU takes any Unix socket whose peer is in the tree as it would have anyway. */
void streams_list_externals(const struct tree *tree, const struct job *job, json_t *externals) {
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++) {
        if (S_ISSOCK(holding->status.stx_mode))
            json_add(externals, json_sprintf("unix[%llu]", holding->status.stx_ino));
        else if (is_external_file(tree, job, holding))
            json_add(externals, json_string(holding_key(holding).text));
    }
}

struct wiring {
    const struct tree *tree;
    const struct job *job;
    json_t *slots;
    json_t *connected; /* the inodes of sockets with a peer outside */
    json_t *links;
    const struct holding **firsts; /* for each slot */
};

static json_t *file_slot(const struct holding *holding, json_t *slot) {
    json_put(slot, "path", path_json(holding->target));
    json_put(slot, "mode", json_count(holding->status.stx_mode & ACCESSPERMS));
    owner_describe(holding->process, &holding->status, slot);
    return slot;
}

static json_t *describe_stream(const struct wiring *wiring, int stream) {
    const struct holding *root = standard_stream(wiring->tree, stream);
    json_t *slot = json_pack("{sssisosb}", "kind", "standard", "fd", stream, "inode",
                             json_count(root->status.stx_ino), "discarded",
                             strcmp(root->target, "/dev/null") == 0);
    return is_named_output(root) ? file_slot(root, slot) : slot;
}

/* NULL for a descriptor that CRIU restores. It would refuse an output file that has since grown. */
static json_t *describe(const struct wiring *wiring, const struct holding *holding) {
    const struct member *member = lifeline_owner(wiring->job, holding);
    if (member)
        return json_pack("{sssi}", "kind", "lifeline", "member",
                         (int)(member - wiring->job->members));
    if (is_store_folder(wiring->tree, wiring->job, holding))
        return json_pack("{ss}", "kind", "nothing");
    if (holding_is_gpu_device(holding))
        return file_slot(holding, json_pack("{ssso}", "kind", "device", "flags",
                                            json_count(holding_info(holding, "flags:"))));
    int stream = stream_of(wiring->tree, holding);
    if (stream != NO_STREAM)
        return describe_stream(wiring, stream);
    if (is_foreign_null(holding))
        return json_pack("{ss}", "kind", "nothing");
    if (streams_reopen(holding))
        return file_slot(holding,
                         json_pack("{sssbsoso}", "kind", is_log(holding) ? "log" : "output",
                                   "readable", holding->readable, "offset",
                                   json_count(holding_info(holding, "pos:")), "size",
                                   json_count(holding->status.stx_size)));
    if (S_ISSOCK(holding->status.stx_mode) &&
        json_object_get(wiring->connected, number_text(holding->status.stx_ino).text))
        return json_pack("{sssisb}", "kind", "closed", "type",
                         holding_socket_option(holding, SO_TYPE), "nonblocking",
                         (holding_info(holding, "flags:") & O_NONBLOCK) != 0);
    json_t *link = json_object_get(wiring->links, number_text(holding->status.stx_ino).text);
    return S_ISSOCK(holding->status.stx_mode) ? json_incref(link) : NULL;
}

/* Takes over the description. */
static unsigned find_slot(struct wiring *wiring, const struct holding *holding, json_t *slot) {
    AUTO_JSON json_t *owned = slot;
    size_t count = json_array_size(wiring->slots);
    for (size_t i = 0; i < count; i++)
        if (json_equal(json_array_get(wiring->slots, i), slot) &&
            (json_object_get(slot, "fd") || holding->fd == HELD_AS_MAPPING ||
             is_same_opening(wiring->firsts[i], holding)))
            return (unsigned)i;
    wiring->firsts[count] = holding;
    json_add(wiring->slots, TAKE(owned));
    return (unsigned)count;
}

int streams_rewire(const struct tree *tree, const struct job *job, struct store_writer *writer,
                   int folder, json_t **ret_section) {
    AUTO_JSON json_t *connected = json_object(), *links = json_object();
    AUTO_FREE const struct holding **firsts = allocate(tree->count, sizeof *firsts);
    AUTO_FREE struct rewiring *rewirings = allocate(tree->count, sizeof *rewirings);
    struct wiring wiring = {tree, job, *ret_section = json_array(), connected, links, firsts};
    TRY(links_describe(tree, writer, links));
    TRY(rewire_list_connections(folder, connected));
    size_t count = 0;
    for (const struct holding *holding = tree->holdings; holding < tree_end(tree); holding++) {
        if (holding->fd == HELD_AS_MAPPING && holding_is_gpu_device(holding))
            (void)find_slot(&wiring, holding,
                            json_pack("{ssss}", "kind", "zeros", "key", holding_key(holding).text));
        json_t *slot = holding->fd < 0 ? NULL : describe(&wiring, holding);
        if (slot)
            rewirings[count++] = (struct rewiring){holding->process->inner_pid, holding->fd,
                                                   find_slot(&wiring, holding, slot)};
    }
    return rewire_image(folder, rewirings, count, (unsigned)json_array_size(wiring.slots));
}
