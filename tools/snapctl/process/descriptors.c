#include "tools/snapctl/process/descriptors.h"

#include <errno.h>
#include <linux/kcmp.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/connections.h"
#include "tools/snapctl/process/files_set_aside.h"
#include "tools/snapctl/snapshot/metadata.h"

#define NO_STREAM (-1)

/* What a copy gets in place of a descriptor. */
struct slot {
    enum slot_kind {
        SLOT_NONE,
        SLOT_STANDARD,
        SLOT_LOG,
        SLOT_OUTPUT,
        SLOT_CLOSED,
        SLOT_CONNECTION,
        SLOT_CONTROL,
        SLOT_DEVICE,
        SLOT_NULL,
        SLOT_ZEROS,
        SLOT_SEMAPHORE
    } kind;
    int fd, discarded, readable, flags, type, nonblocking;
    uint64_t inode, offset, size, member;
    const char *key;
    const struct file_ref *file; /* in a dump, if the slot has a path */
    char *path;                  /* in a restore, with the owner for as_user.h */
    const json_t *owner;
};

/* Each kind's stored name, and the fields that it has. */
static const struct {
    const char *name, *keys[5];
} kinds[] = {
    [SLOT_STANDARD] = {"standard", {"fd", "inode", "discarded"}},
    [SLOT_LOG] = {"log", {"readable", "offset", "size", "path"}},
    [SLOT_OUTPUT] = {"output", {"readable", "offset", "size", "path"}},
    [SLOT_CLOSED] = {"closed", {"type", "nonblocking"}},
    [SLOT_CONNECTION] = {"link", {"peer"}}, /* see connections.c */
    [SLOT_CONTROL] = {"lifeline", {"member"}},
    [SLOT_DEVICE] = {"device", {"flags", "path"}},
    [SLOT_NULL] = {"nothing", {NULL}},
    [SLOT_ZEROS] = {"zeros", {"key"}},
    [SLOT_SEMAPHORE] = {"semaphore", {"size", "nonblocking"}},
};

static json_t *slot_to_json(const struct slot *slot) {
    AUTO_JSON json_t *all =
        json_pack("{si sb sb si si sb sI sI sI sI ss*}", "fd", slot->fd, "discarded",
                  slot->discarded, "readable", slot->readable, "flags", slot->flags, "type",
                  slot->type, "nonblocking", slot->nonblocking, "inode", slot->inode, "offset",
                  slot->offset, "size", slot->size, "member", slot->member, "key", slot->key);
    json_t *json = json_pack("{ss}", "kind", kinds[slot->kind].name);
    for (const char *const *key = kinds[slot->kind].keys; *key; key++)
        (void)json_object_set(json, *key, json_object_get(all, *key));
    if (slot->file) {
        json_put(json, "path", path_json(slot->file->target));
        json_put(json, "mode", json_count(slot->file->status.stx_mode & ACCESSPERMS));
        json_put(json, "inode", json_count(slot->file->status.stx_ino));
        owner_describe(slot->file->process, &slot->file->status, json);
        permissions_describe(slot->file->process, slot->file->target, &slot->file->status, json);
    }
    return json;
}

static int slot_from_json(const json_t *json, struct slot *slot) {
    const char *name;
    json_t *path = NULL;
    TRY(metadata_unpack(json, "a descriptor",
                        "{ss s?i s?b s?b s?i s?i s?b s?I s?I s?I s?I s?s s?o}", "kind", &name, "fd",
                        &slot->fd, "discarded", &slot->discarded, "readable", &slot->readable,
                        "flags", &slot->flags, "type", &slot->type, "nonblocking",
                        &slot->nonblocking, "inode", &slot->inode, "offset", &slot->offset, "size",
                        &slot->size, "member", &slot->member, "key", &slot->key, "path", &path));
    for (enum slot_kind kind = SLOT_STANDARD; kind < COUNT_OF(kinds); kind++)
        if (strcmp(name, kinds[kind].name) == 0)
            slot->kind = kind;
    for (const char *const *key = kinds[slot->kind].keys; *key; key++)
        TRY(metadata_unpack(json, "a descriptor", "{so}", *key, &(json_t *){NULL}));
    slot->owner = json;
    if (!slot->kind || (path && !(slot->path = path_from_json(path))))
        return fail(OUTCOME_DAMAGED, "the snapshot has a malformed descriptor of kind '%s'", name);
    return 0;
}

static void slot_free(struct slot *slot) {
    free(slot->path);
}

static bool is_same_open_file(const struct file_ref *a, const struct file_ref *b) {
    return file_refs_are_of_one_file(a, b) &&
           syscall(SYS_kcmp, a->process->pid, b->process->pid, KCMP_FILE, a->fd, b->fd) == 0;
}

static bool is_terminal(const struct file_ref *ref) {
    return file_ref_is_terminal(ref) && !strstr(ref->target, "ptmx");
}

/* A terminal whose other end is not in the tree. */
static bool is_outer_terminal(const struct tree *tree, const struct file_ref *ref) {
    if (ref->fd < 0 || !is_terminal(ref))
        return false;
    for (const struct file_ref *other = tree->refs; other < tree_end(tree); other++)
        if (file_ref_is_terminal(other) && !is_terminal(other) &&
            (!text_starts_with(ref->target, "/dev/pts/") ||
             file_ref_info(other, "tty-index:") == ref->status.stx_rdev_minor))
            return false;
    return true;
}

/* What is under /sys differs between hosts, and a control group's files end with the group. */
static bool is_of_host(const struct file_ref *ref) {
    return file_ref_is_gpu_device(ref) || (ref->fd >= 0 && path_is_under(ref->target, "/sys"));
}

static bool has_both_ends(const struct tree *tree, const struct file_ref *pipe) {
    for (const struct file_ref *other = tree->refs; other < tree_end(tree); other++)
        if (file_refs_are_of_one_file(pipe, other) && other->writable != pipe->writable)
            return true;
    return false;
}

/* The root's descriptor, if that leads out. An input file or a named pipe is CRIU's to reopen. */
static const struct file_ref *standard_stream(const struct tree *tree, int fd) {
    const struct file_ref *ref = tree->refs;
    while (ref < tree_end(tree) && ref->fd >= 0 && ref->fd < fd)
        ref++;
    if (ref == tree_end(tree) || ref->fd != fd)
        return NULL;
    mode_t mode = ref->status.stx_mode;
    if (S_ISFIFO(mode))
        return ref->target[0] == '/' || has_both_ends(tree, ref) ? NULL : ref;
    return S_ISREG(mode) && fd == STDIN_FILENO ? NULL : ref;
}

static bool is_stream(const struct tree *tree, const struct file_ref *ref, int stream) {
    const struct file_ref *root = standard_stream(tree, stream);
    if (!root)
        return false;
    if (is_terminal(root))
        return file_refs_are_of_one_file(ref, root) || strcmp(ref->target, "/dev/tty") == 0;
    return S_ISFIFO(root->status.stx_mode) ? file_refs_are_of_one_file(ref, root)
                                           : is_same_open_file(ref, root);
}

/* Several streams may be one file. A descriptor then goes by its own number, or else as output. */
static int stream_of(const struct tree *tree, const struct file_ref *ref) {
    if (ref->fd < 0)
        return NO_STREAM;
    const int candidates[] = {MIN(ref->fd, STDERR_FILENO), STDOUT_FILENO, STDERR_FILENO,
                              STDIN_FILENO};
    for (size_t i = ref->fd > STDERR_FILENO; i < COUNT_OF(candidates); i++)
        if (is_stream(tree, ref, candidates[i]))
            return candidates[i];
    return NO_STREAM;
}

static bool is_named_output(const struct file_ref *ref) {
    return ref->fd >= 0 && ref->writable && !ref->deleted && file_ref_is_plain_file(ref);
}

static bool is_log(const struct file_ref *ref) {
    return is_named_output(ref) && file_ref_info(ref, "flags:") & O_APPEND;
}

bool descriptors_reopens(const struct file_ref *ref) {
    return is_named_output(ref) && (!ref->readable || is_log(ref));
}

static const struct member *control_socket_owner(const struct job *job,
                                                 const struct file_ref *ref) {
    for (const struct member *member = job->members; member < job_end(job); member++)
        if (member->process.pid == ref->process->pid && member->reply.report.lifeline_fd == ref->fd)
            return member;
    return NULL;
}

/* A child that was forked during the dump has it too. */
static bool is_store_folder(const struct tree *tree, const struct job *job,
                            const struct file_ref *ref) {
    if (ref->fd < 0 || !S_ISDIR(ref->status.stx_mode))
        return false;
    for (const struct file_ref *other = tree->refs; other < tree_end(tree); other++)
        for (const struct member *member = job->members; member < job_end(job); member++)
            if (member->process.pid == other->process->pid &&
                member->reply.report.store_fd == other->fd && is_same_open_file(ref, other))
                return true;
    return false;
}

static bool is_foreign_null(const struct file_ref *ref) {
    return ref->fd >= 0 && ref->foreign && strcmp(ref->target, "/dev/null") == 0;
}

bool descriptors_replaces(const struct tree *tree, const struct job *job,
                          const struct file_ref *ref) {
    return is_store_folder(tree, job, ref) || stream_of(tree, ref) != NO_STREAM ||
           (is_log(ref) && !ref->readable) || is_of_host(ref);
}

/* CRIU would look for each of these by its name, and might not find it. */
static bool is_external_file(const struct tree *tree, const struct job *job,
                             const struct file_ref *ref) {
    if (file_ref_is_plain_file(ref))
        return ref->deleted || ref->foreign;
    if (S_ISCHR(ref->status.stx_mode))
        return file_ref_is_gpu_device(ref) || is_foreign_null(ref) ||
               (ref->foreign && stream_of(tree, ref) != NO_STREAM);
    return is_store_folder(tree, job, ref) || is_of_host(ref);
}

/* CRIU takes any Unix socket whose peer is in the tree as it would have anyway. */
void descriptors_list_externals(const struct tree *tree, const struct job *job, json_t *externals) {
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        if (S_ISSOCK(ref->status.stx_mode))
            json_add(externals, json_sprintf("unix[%llu]", ref->status.stx_ino));
        else if (is_external_file(tree, job, ref))
            json_add(externals, json_string(file_ref_key(ref).text));
    }
}

static struct slot describe_stream(const struct tree *tree, int stream) {
    const struct file_ref *root = standard_stream(tree, stream);
    /* All get the one that is opened, so root must not open it where another user can swap it. */
    for (const struct file_ref *ref = root; root->process->uid == 0 && ref < tree_end(tree); ref++)
        if (ref->process->uid != 0 && ref->fd >= 0 && is_same_open_file(ref, root) &&
            is_named_output(ref) && owner_can_swap(ref->process, ref->target))
            root = ref;
    return (struct slot){SLOT_STANDARD, .fd = stream, .inode = root->status.stx_ino,
                         .discarded = strcmp(root->target, "/dev/null") == 0,
                         .file = is_named_output(root) ? root : NULL};
}

static uint64_t event_count(const struct file_ref *ref) {
    AUTO_FREE char *line = file_ref_info_line(ref, "eventfd-count:");
    return line ? strtoull(strchr(line, ':') + 1, NULL, 16) : 0;
}

/* A service such as syslog, which a copy's host may have too. */
static void describe_service(const struct file_ref *ref, json_t *json) {
    struct sockaddr_un peer = {0};
    AUTO_CLOSE int fd = file_ref_borrow(ref);
    if (file_ref_socket_option(ref, SO_TYPE) != SOCK_DGRAM ||
        getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer - 1}) < 0 ||
        *peer.sun_path != '/')
        return;
    json_put(json, "path", path_json(peer.sun_path));
    owner_describe(ref->process, NULL, json);
}

static int access_flags(const struct file_ref *ref) {
    if (ref->writable)
        return ref->readable ? O_RDWR : O_WRONLY;
    return ref->readable ? O_RDONLY : O_PATH;
}

/* CRIU restores the others, but would refuse an output file that has since grown. `connected` has
 * the inodes of sockets with a peer outside the tree. */
static struct slot describe(const struct tree *tree, const struct job *job, const json_t *connected,
                            const struct file_ref *ref) {
    const struct member *member = control_socket_owner(job, ref);
    if (member)
        return (struct slot){SLOT_CONTROL, .member = (uint64_t)(member - job->members)};
    if (is_store_folder(tree, job, ref))
        return (struct slot){.kind = SLOT_NULL};
    if (is_of_host(ref))
        return (struct slot){SLOT_DEVICE, .flags = access_flags(ref), .file = ref};
    int stream = stream_of(tree, ref);
    if (stream != NO_STREAM)
        return describe_stream(tree, stream);
    if (is_foreign_null(ref) || is_outer_terminal(tree, ref))
        return (struct slot){.kind = SLOT_NULL};
    bool nonblocking = file_ref_info(ref, "flags:") & O_NONBLOCK;
    if (strcmp(ref->target, "anon_inode:[eventfd]") == 0 && /* CRIU would make a plain counter */
        file_ref_info(ref, "eventfd-semaphore:"))
        return (struct slot){SLOT_SEMAPHORE, .nonblocking = nonblocking, .size = event_count(ref)};
    if (descriptors_reopens(ref))
        return (struct slot){is_log(ref) ? SLOT_LOG : SLOT_OUTPUT, .readable = ref->readable,
                             .size = ref->status.stx_size, .offset = file_ref_info(ref, "pos:"),
                             .file = ref};
    if (S_ISSOCK(ref->status.stx_mode) &&
        json_object_get(connected, number_text(ref->status.stx_ino).text))
        return (struct slot){SLOT_CLOSED, .type = file_ref_socket_option(ref, SO_TYPE),
                             .nonblocking = nonblocking};
    return (struct slot){.kind = SLOT_NONE};
}

/* Takes over `slot`, and adds it unless it is there. `firsts` has the first user of each. */
static unsigned find_slot(json_t *slots, const struct file_ref **firsts, const struct file_ref *ref,
                          json_t *slot) {
    AUTO_JSON json_t *owned = slot;
    size_t count = json_array_size(slots);
    for (size_t i = 0; i < count; i++)
        if (json_equal(json_array_get(slots, i), slot) &&
            (json_object_get(slot, "fd") || ref->fd == HELD_AS_MAPPING ||
             is_same_open_file(firsts[i], ref)))
            return (unsigned)i;
    firsts[count] = ref;
    json_add(slots, TAKE(owned));
    return (unsigned)count;
}

int descriptors_dump(const struct tree *tree, const struct job *job, struct store_writer *writer,
                     int image_folder, json_t *metadata) {
    AUTO_JSON json_t *connected = json_object(), *ends = json_object(), *slots = json_array();
    AUTO_FREE const struct file_ref **firsts = allocate(tree->count, sizeof *firsts);
    AUTO_FREE struct descriptor_edit *edits = allocate(tree->count, sizeof *edits);
    TRY(connections_dump(tree, metadata, writer, ends));
    TRY(image_edit_list_connections(image_folder, connected));
    size_t count = 0;
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        if (ref->fd == HELD_AS_MAPPING && file_ref_is_gpu_device(ref)) {
            struct external_key key = file_ref_key(ref);
            (void)find_slot(slots, firsts, ref,
                            slot_to_json(&(struct slot){SLOT_ZEROS, .key = key.text}));
        }
        if (ref->fd < 0)
            continue;
        struct slot slot = describe(tree, job, connected, ref);
        json_t *json = slot.kind ? slot_to_json(&slot) : NULL;
        if (slot.kind == SLOT_CLOSED)
            describe_service(ref, json);
        if (!json && S_ISSOCK(ref->status.stx_mode))
            json = json_incref(json_object_get(ends, number_text(ref->status.stx_ino).text));
        if (json)
            edits[count++] = (struct descriptor_edit){ref->process->inner_pid, ref->fd,
                                                      find_slot(slots, firsts, ref, json)};
    }
    json_put(metadata, "streams", json_incref(slots));
    return image_edit_descriptors(image_folder, edits, count, (unsigned)json_array_size(slots));
}

int descriptors_check(const json_t *metadata, struct causes *causes) {
    const json_t *slots = json_object_get(metadata, "streams");
    for (size_t i = 0; i < json_array_size(slots); i++) {
        CLEANUP(slot_free) struct slot slot = {0};
        TRY(slot_from_json(json_array_get(slots, i), &slot));
        if (slot.kind == SLOT_LOG)
            causes_add(causes, path_check_writable(slot.path));
    }
    return connections_check(metadata);
}

/* Each of these returns a descriptor, or -1 with errno set. */

static int open_null(void) {
    return open("/dev/null", O_RDWR | O_CLOEXEC);
}

static int open_log(const struct slot *slot) {
    int fd = open_or_make(slot->owner, slot->path, O_APPEND | (slot->readable ? O_RDWR : O_WRONLY));
    if (fd >= 0 && slot->readable)
        (void)lseek(fd, (off_t)slot->offset, SEEK_SET);
    return fd;
}

/* The copy goes on from where the file then ended, and must garble no one's later bytes. A new
 * instance of a server goes on after those. */
static int open_output(const struct slot *slot, bool is_new_instance) {
    int fd = -1;
    if (path_is_being_written(slot->owner, slot->path))
        fd = set_aside_copy(slot->owner, slot->path, slot->size);
    else if (is_new_instance || set_aside_tail(slot->owner, slot->path, slot->size, NULL) == 0)
        fd = owner_open(slot->owner, slot->path, O_WRONLY);
    bool appends = is_new_instance && slot->offset == slot->size;
    if (fd >= 0 && lseek(fd, appends ? 0 : (off_t)slot->offset, appends ? SEEK_END : SEEK_SET) < 0)
        close_pointed(&fd);
    return fd;
}

/* NVML in a forked worker goes through the GPU devices that it inherited, and new ones will do.
 * Another host may lack some, as it may a file under /sys. */
static int open_device(const struct slot *slot) {
    int fd = owner_open(slot->owner, slot->path, slot->flags & (O_ACCMODE | O_PATH));
    return fd >= 0 ? fd : open_null();
}

static int open_closed_connection(const struct slot *slot) {
    int ends[2], type = slot->type | SOCK_CLOEXEC | (slot->nonblocking ? SOCK_NONBLOCK : 0);
    if (slot->path) {
        struct sockaddr_un service = {.sun_family = AF_UNIX};
        COPY_TEXT(service.sun_path, slot->path);
        AS_OWNER_OF(slot->owner);
        int fd = socket(AF_UNIX, type, 0);
        if (connect(fd, (struct sockaddr *)&service, sizeof service) == 0)
            return fd;
        close_pointed(&fd);
    }
    if (socketpair(AF_UNIX, type, 0, ends) < 0)
        return -1;
    close_pointed(&ends[1]);
    return ends[0];
}

static int open_semaphore(const struct slot *slot) {
    int fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC | (slot->nonblocking ? EFD_NONBLOCK : 0));
    if (eventfd_write(fd, slot->size) < 0)
        close_pointed(&fd);
    return fd;
}

static int open_new_log(struct streams *streams) {
    if (streams->made_output)
        return open(streams->output, O_WRONLY | O_APPEND | O_CLOEXEC);
    char state[PATH_MAX];
    const char *setting = setting_get("XDG_STATE_HOME");
    if (parse_path(setting ? setting : "~/.local/state", state) < 0)
        COPY_TEXT(state, "/var/tmp");
    const char *const folders[] = {state, "/var/tmp"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        AUTO_FREE char *path = text_format("%s/gpusnap%c%s-XXXXXX.log", folders[i], i ? '-' : '/',
                                           snapshot_info(streams->snapshot)->id);
        AUTO_PARENT __attribute__((unused)) struct parent made = parent_open(NULL, path);
        int fd = mkostemps(path, (int)strlen(".log"), O_APPEND | O_CLOEXEC);
        if (fd >= 0) {
            free(streams->output);
            streams->output = TAKE(path);
            streams->made_output = true;
            return fd;
        }
    }
    return -1;
}

/* Whoever reads a pipe waits for its end. A copy that lost its reader would be harmed, and so would
 * one that lost its terminal: sudo's ends with us. A file that gets our JSON holds nothing else. */
static bool can_be_left_with_copy(int fd) {
    struct stat status;
    return !isatty(fd) && !output_is_json() && fstat(fd, &status) == 0 &&
           !S_ISFIFO(status.st_mode) && !S_ISSOCK(status.st_mode) &&
           (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

static int open_standard(struct streams *streams, const struct slot *slot) {
    int own = caller ? caller->streams[(unsigned)slot->fd % COUNT_OF(caller->streams)] : slot->fd;
    if (streams->foreground)
        return fcntl(own, F_DUPFD_CLOEXEC, 0);
    if (slot->fd == STDIN_FILENO || slot->discarded)
        return open_null();
    int fd = slot->path ? open_log(slot) : -1;
    if (fd >= 0 && !streams->output)
        streams->output = must(strdup(slot->path));
    if (fd >= 0)
        return fd;
    return can_be_left_with_copy(own) ? fcntl(own, F_DUPFD_CLOEXEC, 0) : open_new_log(streams);
}

static int open_slot(struct streams *streams, const struct slot *slot, struct loader *loader) {
    errno = EINVAL; /* for a member that is not there */
    switch (slot->kind) {
    case SLOT_CONTROL:
        return loader_take_control_socket(loader, slot->member);
    case SLOT_STANDARD:
        return open_standard(streams, slot);
    case SLOT_LOG:
        return open_log(slot);
    case SLOT_OUTPUT:
        return open_output(slot, streams->is_new_instance);
    case SLOT_CLOSED:
        return open_closed_connection(slot);
    case SLOT_DEVICE:
        return open_device(slot);
    case SLOT_SEMAPHORE:
        return open_semaphore(slot);
    case SLOT_ZEROS:
        return open("/dev/zero", O_RDWR | O_CLOEXEC);
    default:
        return open_null();
    }
}

static bool can_be_polled(int fd) {
    AUTO_CLOSE int epoll = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){0}) == 0;
}

int descriptors_restore(const json_t *metadata, struct streams *streams, struct loader *loader,
                        struct rpc_session *session, int image_folder) {
    const json_t *slots = json_object_get(metadata, "streams");
    for (unsigned i = 0; i < json_array_size(slots); i++) {
        CLEANUP(slot_free) struct slot slot = {0};
        TRY(slot_from_json(json_array_get(slots, i), &slot));
        if (slot.kind == SLOT_CONNECTION)
            continue;
        AUTO_CLOSE int fd = open_slot(streams, &slot, loader);
        if (fd < 0)
            return fail_errno(errno, "cannot open %s for the copy",
                              slot.path ? slot.path : "a descriptor");
        if ((slot.kind == SLOT_STANDARD || slot.kind == SLOT_DEVICE) && !can_be_polled(fd))
            TRY(image_edit_stop_polling(image_folder, slot.inode));
        /* A mapping has no descriptor to rewire, so it goes by CRIU's own key. */
        TRY(rpc_inherit(session, slot.key ? slot.key : slot_key(i).text, fd));
    }
    return connections_restore(streams->snapshot, metadata, session);
}
