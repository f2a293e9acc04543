#include "tools/snapctl/process/address_moves.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/permissions.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/snapshot/metadata.h"

#define MOVES_MODE 0444
#define MOVES_MAX 65536

static struct address_move *end_of(const struct address_moves *moves) {
    return moves->items + moves->count;
}

void address_moves_free(struct address_moves *moves) {
    free(moves->items);
}

static json_t *place_to_json(struct endpoint endpoint, const char *path) {
    char host[INET6_ADDRSTRLEN];
    return json_pack("[sio]", inet_ntop(AF_INET6, &endpoint.host, host, sizeof host), endpoint.port,
                     path_json(path));
}

static int place_from_json(const json_t *json, struct endpoint *endpoint,
                           char ret_path[SOCKET_PATH_BYTES]) {
    const char *host;
    int port;
    json_t *stored;
    TRY(metadata_unpack(json, "a moved address", "[sio]", &host, &port, &stored));
    AUTO_FREE char *path = path_from_json(stored);
    if (!path || inet_pton(AF_INET6, host, &endpoint->host) != 1)
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata has a malformed address");
    endpoint->port = (uint16_t)port;
    (void)snprintf(ret_path, SOCKET_PATH_BYTES, "%s", path);
    return 0;
}

/* A process with mounts of its own could have put anything there, even a file that it cannot read.
 */
int address_moves_dump(pid_t pid, struct address_moves *moves, json_t *metadata) {
    AUTO_CLOSE int fd = open(process_path(pid, "root" ADDRESS_MOVES_FILE).text,
                             O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;
    struct process process;
    if (fd < 0 || fstat(fd, &status) < 0 || status.st_mode != (S_IFREG | MOVES_MODE) ||
        process_read(pid, &process) < 0 || (status.st_uid != 0 && status.st_uid != process.uid))
        return 0;
    moves->count = MIN((size_t)status.st_size / sizeof *moves->items, MOVES_MAX);
    moves->items = allocate(moves->count, sizeof *moves->items);
    int error = pread_all(fd, moves->items, moves->count * sizeof *moves->items, 0);
    if (error)
        return fail_errno(error, "cannot read where the sockets of process %d have moved", pid);
    json_t *section = json_array();
    for (struct address_move *it = moves->items; it < end_of(moves); it++) {
        it->from_path[SOCKET_PATH_BYTES - 1] = it->to_path[SOCKET_PATH_BYTES - 1] = '\0';
        if (address_move_changes(it))
            json_add(section, json_pack("{si so so}", "type", it->type, "from",
                                        place_to_json(it->from, it->from_path), "to",
                                        place_to_json(it->to, it->to_path)));
    }
    json_put(metadata, "address_moves", section);
    return 0;
}

int address_moves_read(const json_t *metadata, struct address_moves *moves) {
    const json_t *section = json_object_get(metadata, "address_moves");
    moves->count = json_array_size(section);
    moves->items = allocate(moves->count, sizeof *moves->items);
    for (size_t i = 0; i < moves->count; i++) {
        struct address_move *it = &moves->items[i];
        json_t *from, *to;
        it->use = USE_PUBLIC;
        TRY(metadata_unpack(json_array_get(section, i), "a moved address", "{si so so}", "type",
                            &it->type, "from", &from, "to", &to));
        TRY(place_from_json(from, &it->from, it->from_path));
        TRY(place_from_json(to, &it->to, it->to_path));
    }
    return 0;
}

/* The last restore's come last, and only they know a use. */
const struct address_move *address_moves_find(const struct address_moves *moves,
                                              const struct listener *listener) {
    for (size_t i = moves->count; i--;) {
        const struct address_move *it = &moves->items[i];
        if (it->type == listener->type &&
            (listener->host ? endpoints_are_equal(it->to, listener->from)
                            : strcmp(it->to_path, listener->name) == 0))
            return it;
    }
    return NULL;
}

int address_moves_check(void) {
    return access(COPY_FOLDER, F_OK) == 0 ? 0 : path_check_writable(COPY_FOLDER);
}

static void add_listener(struct address_moves *moves, const struct listener *listener) {
    struct in6_addr known = address_moves_host(moves, listener->from.host);
    bool is_on_all = host_is_any(&listener->from.host);
    if (!is_on_all && !IN6_ARE_ADDR_EQUAL(&known, &listener->to.host)) {
        char host[INET6_ADDRSTRLEN];
        size_t start = listener->family == AF_INET ? sizeof known - sizeof(struct in_addr) : 0;
        print_warning(
            "this host lacks the address %s, so its sockets move to %s", listener->host,
            inet_ntop(listener->family, listener->to.host.s6_addr + start, host, sizeof host));
        moves->items[moves->count++] =
            (struct address_move){.from.host = listener->from.host, .to.host = listener->to.host};
    }
    if (!listener_is_named(listener) || strlen(listener->name) >= SOCKET_PATH_BYTES)
        return;
    struct address_move *move = &moves->items[moves->count++];
    *move =
        (struct address_move){.from = {is_on_all ? known : listener->to.host, listener->from.port},
                              .to = listener->to,
                              .type = listener->type,
                              .use = (int)listener->use};
    if (!listener->host) {
        COPY_TEXT(move->from_path, listener->name);
        COPY_TEXT(move->to_path, listener->new_path ?: listener->name);
    }
}

/* Has an earlier move lead on to where its end has now gone. */
static struct address_move continued(struct address_move move, const struct address_moves *now) {
    const char *path = address_moves_path(now, move.to_path);
    if (path)
        COPY_TEXT(move.to_path, path);
    move.to = (struct endpoint){address_moves_host(now, move.to.host),
                                address_moves_port(now, move.type, move.to.port)};
    if (move.from.port && !host_is_any(&move.from.host))
        move.from.host = move.to.host;
    return move;
}

static bool any_changes(const struct address_moves *moves) {
    bool found = false;
    for (const struct address_move *it = moves->items; it < end_of(moves); it++)
        found |= address_move_changes(it);
    return found;
}

static void make_mount_point(void) {
    WITH_OWN_FILES; /* /dev is a mount, which no caller can swap */
    (void)mkdir(COPY_FOLDER, 0755);
}

/* Any user of the copy may have to bind a path in it again. */
static int make_folder(const struct address_moves *moves) {
    make_mount_point();
    if (mount("gpusnap", COPY_FOLDER, "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777") < 0)
        return fail_errno(errno, "cannot give the copy a " COPY_FOLDER " of its own");
    AUTO_CLOSE int fd = open(ADDRESS_MOVES_FILE, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0);
    int error = fd < 0 || fchmod(fd, MOVES_MODE) < 0
                    ? errno
                    : pwrite_all(fd, moves->items, moves->count * sizeof *moves->items, 0);
    return error ? fail_errno(error, "cannot write " ADDRESS_MOVES_FILE) : 0;
}

int address_moves_restore(const struct address_moves *earlier, struct listeners *listeners,
                          int image_folder) {
    AUTO_FREE struct address_move *items =
        allocate(earlier->count + 2 * listeners->count, sizeof *items);
    struct address_moves now = {items + earlier->count, 0};
    for (const struct listener *it = listeners->items; it < listeners_end(listeners); it++)
        add_listener(&now, it);
    for (size_t i = 0; i < earlier->count; i++)
        items[i] = continued(earlier->items[i], &now);
    struct address_moves all = {items, earlier->count + now.count};
    if (any_changes(&now))
        TRY(image_edit_move_sockets(image_folder, &now));
    listeners->have_moved = earlier->count || any_changes(&now);
    int result = all.count ? make_folder(&all) : 0;
    return listeners->have_moved ? result : 0; /* or else only a later dump would read it */
}
