#include "tools/snapctl/process/listener_uses.h"

#include <ctype.h>
#include <poll.h>
#include <unistd.h>

#include "common/protocol/thread_signal.h"
#include "tools/snapctl/base/output.h"

#define NCCL_RAS_PORT 28028           /* every NCCL job wants it, and does without */
#define MULTIPROCESSING_PART "/pymp-" /* of the paths of Python's multiprocessing */

struct evidence {
    const struct process *root;
    const struct address_moves *moves;
    uint16_t ready_port;
    json_t *inside, *outside; /* by a listener's name: it has a connection from there */
};

static char *end_text(struct endpoint end) {
    const uint32_t *words = end.host.s6_addr32;
    return text_format("%x %x %x %x %u", words[0], words[1], words[2], words[3], end.port);
}

static bool has_process(const struct tree *tree, pid_t pid) {
    for (size_t i = 0; i < tree->processes.count; i++)
        if (tree->processes.items[i].pid == pid)
            return true;
    return false;
}

char *socket_path_of(pid_t pid, const struct sockaddr_un *address, size_t size) {
    char name[SOCKET_PATH_BYTES], folder[PATH_MAX] = "";
    socket_path_text(address->sun_path, MIN(size, sizeof *address) - sizeof(sa_family_t), name);
    bool is_relative = *address->sun_path && *name != '/' &&
                       readlink(process_path(pid, "cwd").text, folder, sizeof folder - 1) > 0;
    return text_format("%s%s%s", folder, is_relative ? "/" : "", name);
}

static void note_path(const struct tree *tree, const struct file_ref *ref, int fd,
                      struct evidence *evidence) {
    struct sockaddr_un address = {0};
    socklen_t size = sizeof address;
    struct ucred peer = {0};
    (void)getsockname(fd, (struct sockaddr *)&address, &size);
    (void)getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    AUTO_FREE char *path = socket_path_of(ref->process->pid, &address, size);
    (void)json_object_set_nocheck(
        has_process(tree, peer.pid) ? evidence->inside : evidence->outside, path, json_true());
}

/* An accepted connection has its listener's name. One that the peer has closed tells nothing. */
static void note_connections(const struct tree *tree, struct evidence *evidence) {
    AUTO_JSON json_t *own_ends = json_object(), *far_ends = json_array();
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        if (ref->fd < 0 || !S_ISSOCK(ref->status.stx_mode))
            continue;
        AUTO_CLOSE int fd = file_ref_borrow(ref);
        union ip_address own = {.v6 = {0}}, far = own;
        if (getpeername(fd, &far.any, &(socklen_t){sizeof far}) < 0 ||
            file_ref_socket_option(ref, SO_TYPE) == SOCK_DGRAM ||
            poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) != 0)
            continue;
        if (far.any.sa_family == AF_UNIX) {
            note_path(tree, ref, fd, evidence);
            continue;
        }
        (void)getsockname(fd, &own.any, &(socklen_t){sizeof own});
        AUTO_FREE char *here = end_text(endpoint_of(&own)), *there = end_text(endpoint_of(&far));
        json_put(own_ends, here, json_true());
        json_add(far_ends, json_pack("[ss]", number_text(endpoint_of(&own).port).text, there));
    }
    for (size_t i = 0; i < json_array_size(far_ends); i++) {
        const char *port, *there;
        if (json_unpack(json_array_get(far_ends, i), "[ss]", &port, &there) == 0)
            json_put(json_object_get(own_ends, there) ? evidence->inside : evidence->outside, port,
                     json_true());
    }
}

/* A process without the library, or under chroot(), would go on using an old address. */
static bool follows_moves(const struct tree *tree) {
    const struct process *last = NULL;
    for (const struct file_ref *ref = tree->refs; ref < tree_end(tree); ref++) {
        if (ref->fd <= STDERR_FILENO || !S_ISSOCK(ref->status.stx_mode) || ref->process == last)
            continue;
        last = ref->process;
        if (!thread_signal_is_caught(last->pid) ||
            readlink(process_path(last->pid, "root").text, (char[2]){0}, 2) > 1)
            return false;
    }
    return true;
}

static bool has_word(pid_t pid, const char *file_name, const char *word) {
    AUTO_FCLOSE FILE *file = process_open(pid, file_name);
    AUTO_FREE char *entry = NULL;
    for (size_t capacity = 0; file && getdelim(&entry, &capacity, '\0', file) > 0;)
        for (const char *at = entry; *word && (at = strstr(at, word)); at++)
            if ((at == entry || !isalnum((unsigned char)at[-1])) &&
                !isalnum((unsigned char)at[strlen(word)]))
                return true;
    return false;
}

/* Whoever starts a program knows an address that they gave it. */
static bool seems_made_up(const struct listener *listener, pid_t root) {
    const char *name = listener->name;
    AUTO_FREE char *temporary = listener->host ? NULL : process_variable(root, "TMPDIR");
    bool is_likely = listener->host
                         ? listener->from.port >= FIRST_EPHEMERAL_PORT
                         : *name == '@' || path_is_under(name, "/tmp") ||
                               path_is_under(name, "/var/tmp") || path_is_under(name, "/dev/shm") ||
                               (temporary && *temporary && text_starts_with(name, temporary));
    const char *word = *name == '/' ? strrchr(name, '/') + 1 : name + (*name == '@');
    return is_likely && !has_word(root, "cmdline", word) && !has_word(root, "environ", word);
}

static enum listener_use find_use(const struct listener *listener,
                                  const struct evidence *evidence) {
    uint16_t port = listener->from.port;
    if (port && port == evidence->ready_port && listener->type == SOCK_STREAM)
        return USE_READY;
    /* A copy's own connections no longer lead to its listeners. */
    const struct address_move *known = address_moves_find(evidence->moves, listener);
    if (known && known->use == USE_READY)
        return evidence->ready_port ? USE_PUBLIC : USE_READY;
    if (!listener_is_named(listener) || strlen(listener->name) >= SOCKET_PATH_BYTES ||
        json_object_get(evidence->outside, listener->name))
        return USE_PUBLIC;
    if (known)
        return MIN((unsigned)known->use, USE_PRIVATE);
    if (port == NCCL_RAS_PORT || strstr(listener->name, MULTIPROCESSING_PART))
        return USE_PRIVATE;
    bool is_made_up = seems_made_up(listener, evidence->root->pid);
    if (json_object_get(evidence->inside, listener->name))
        return is_made_up ? USE_PRIVATE : USE_INTERNAL;
    return !is_made_up ? USE_PUBLIC : listener->peer ? USE_PRIVATE : USE_UNKNOWN;
}

int listener_uses_dump(const struct tree *tree, const struct address_moves *moves,
                       uint16_t ready_port, json_t *metadata) {
    CLEANUP(listeners_free) struct listeners listeners = {0};
    TRY(listeners_read(metadata, &listeners));
    if (!listeners.count)
        return 0;
    AUTO_JSON json_t *inside = json_object(), *outside = json_object();
    struct evidence evidence = {tree->processes.items, moves, ready_port, inside, outside};
    bool is_fixed = !follows_moves(tree);
    note_connections(tree, &evidence);
    for (struct listener *it = listeners.items; it < listeners_end(&listeners); it++) {
        const struct address_move *known = address_moves_find(moves, it);
        json_put(it->json, "use", json_string(listener_use_name(find_use(it, &evidence))));
        if (is_fixed)
            json_put(it->json, "fixed", json_true());
        if (known && known->from.port != known->to.port)
            json_put(it->json, "first_port", json_count(known->from.port));
    }
    return 0;
}
