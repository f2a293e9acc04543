#include "tools/snapctl/criu/image_edit.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/protobuf.h"

/* The numbers of CRIU's core.proto, fdinfo.proto, fsnotify.proto, inventory.proto, memfd.proto,
 * regfile.proto, sk-inet.proto, sk-packet.proto and sk-unix.proto. */
enum {
    INVENTORY_IDS = 3,
    IDS_FILES = 2,
    IDS_PID_NAMESPACE = 5
};
enum {
    FDINFO_ID = 1,
    FDINFO_TYPE = 3,
    FDINFO_FD = 4
};
enum {
    FILE_TYPE = 1,
    FILE_ID = 2,
    FILE_REGULAR = 3,
    TYPE_REGULAR = 1
};
enum {
    REGULAR_ID = 1,
    REGULAR_FLAGS = 2,
    REGULAR_POSITION = 3,
    REGULAR_OWNER = 5,
    REGULAR_NAME,
    REGULAR_SIZE = 8,
    REGULAR_EXTERNAL = 9,
    REGULAR_MODE = 10
};
enum {
    FILE_INET = 4,
    INET_TYPE = 4,
    INET_SOURCE_PORT = 7,
    INET_DESTINATION_PORT,
    INET_SOURCE = 11,
    INET_DESTINATION
};
enum {
    FILE_INOTIFY = 13,
    INOTIFY_WATCH = 5,
    WATCH_HANDLE = 7,
    HANDLE_PATH = 4
};
enum {
    FILE_EPOLL = 9,
    EPOLL_TARGET = 4,
    TARGET_INODE = 6
};
enum {
    OWNER_FIELDS = 5
};
enum {
    FILE_UNIX = 16,
    UNIX_INODE = 2,
    UNIX_TYPE = 3,
    UNIX_FLAGS = 6,
    UNIX_PEER = 8,
    UNIX_NAME = 11,
    UNIX_NAME_FOLDER = 14,
    FLAG_OUTSIDE = 1
};
enum {
    PACKET_SOCKET = 1,
    PACKET_SIZE,
    PACKET_FILES = 4
};
enum {
    MEMFD_NAME = 1,
    MEMFD_USER,
    MEMFD_INODE = 5,
    MEMFD_MODE = 9
};

#define FIRST_SLOT_ID 0x40000000U /* CRIU counts its own from 1 */
#define PIDS_FOR_CRIU 16          /* a wrapper script may take a few */

int image_load(int folder, const char *name, struct protobuf *image) {
    WITH_OWN_FILES;
    AUTO_CLOSE int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return fail_errno(errno, "cannot open CRIU's %s", name);
    image->size = image->capacity = MAX((size_t)status.st_size, IMAGE_HEADER_BYTES);
    image->data = allocate(image->size, 1);
    int error = pread_all(fd, image->data, image->size, 0);
    return error ? fail_errno(error, "cannot read CRIU's %s", name) : 0;
}

int image_save(int folder, const char *name, const struct protobuf *image) {
    WITH_OWN_FILES;
    AUTO_CLOSE int fd = openat(folder, name, O_WRONLY | O_TRUNC | O_CLOEXEC);
    int error = fd < 0 ? errno : pwrite_all(fd, image->data, image->size, 0);
    return error ? fail_errno(error, "cannot write CRIU's %s", name) : 0;
}

struct span image_entries(const struct protobuf *image) {
    return (struct span){image->data + IMAGE_HEADER_BYTES, image->size - IMAGE_HEADER_BYTES};
}

/* Of two values of one field the later counts, so `changes` need only follow the entry. */
static void add_entry(struct protobuf *image, struct span entry, const struct protobuf *changes) {
    uint32_t size = (uint32_t)(entry.size + changes->size);
    protobuf_append(image, &size, sizeof size);
    protobuf_append(image, entry.data, entry.size);
    protobuf_append(image, changes->data, changes->size);
}

struct short_text slot_key(unsigned slot) {
    return short_text("proc/gpusnap/%u", slot);
}

static void add_slot(struct protobuf *image, unsigned slot) {
    AUTO_PROTOBUF struct protobuf owner = {0}, regular = {0}, file = {0};
    for (unsigned field = 1; field <= OWNER_FIELDS; field++)
        protobuf_put_number(&owner, field, 0);
    AUTO_FREE char *name = text_format("/%s", slot_key(slot).text);
    protobuf_put_number(&regular, REGULAR_ID, FIRST_SLOT_ID + slot);
    protobuf_put_number(&regular, REGULAR_FLAGS, O_RDWR);
    protobuf_put_number(&regular, REGULAR_POSITION, 0);
    protobuf_put_message(&regular, REGULAR_OWNER, &owner);
    protobuf_put_text(&regular, REGULAR_NAME, name);
    protobuf_put_number(&file, FILE_TYPE, TYPE_REGULAR);
    protobuf_put_number(&file, FILE_ID, FIRST_SLOT_ID + slot);
    protobuf_put_message(&file, FILE_REGULAR, &regular);
    add_entry(image, (struct span){0}, &file);
}

static int name_descriptor_table(int folder, pid_t pid, char **ret_name) {
    AUTO_FREE char *name = text_format("ids-%d.img", pid);
    AUTO_PROTOBUF struct protobuf image = {0};
    TRY(image_load(folder, name, &image));
    struct span rest = image_entries(&image), entry = {0};
    (void)protobuf_next_entry(&rest, &entry);
    *ret_name = text_format("fdinfo-%u.img", (unsigned)protobuf_find(entry, IDS_FILES).number);
    return 0;
}

/* Points one process's descriptors at their slots, and notes the ids of the files they had. */
static int rewire_process(int folder, const struct descriptor_edit *edits, size_t count,
                          json_t *replaced) {
    AUTO_FREE char *name = NULL;
    AUTO_PROTOBUF struct protobuf old = {0}, new = {0};
    TRY(name_descriptor_table(folder, edits->inner_pid, &name));
    TRY(image_load(folder, name, &old));
    protobuf_append(&new, old.data, IMAGE_HEADER_BYTES);

    AUTO_JSON json_t *slots = json_object();
    for (size_t i = 0; i < count; i++)
        json_put(slots, number_text(edits[i].fd).text, json_count(edits[i].slot));
    size_t found = 0;
    for (struct span rest = image_entries(&old), entry; protobuf_next_entry(&rest, &entry);) {
        AUTO_PROTOBUF struct protobuf changes = {0};
        json_t *slot =
            json_object_get(slots, number_text(protobuf_find(entry, FDINFO_FD).number).text);
        if (slot) {
            json_put(replaced, number_text(protobuf_find(entry, FDINFO_ID).number).text,
                     json_true());
            protobuf_put_number(&changes, FDINFO_ID, FIRST_SLOT_ID + json_integer_value(slot));
            protobuf_put_number(&changes, FDINFO_TYPE, TYPE_REGULAR);
            found++;
        }
        add_entry(&new, entry, &changes);
    }
    if (found != count)
        return fail(OUTCOME_FAILED, "CRIU's %s lacks a descriptor that the process has", name);
    return image_save(folder, name, &new);
}

/* A message cannot be changed by adding to it from outside, since each part must be whole. */
static void add_with_part(struct protobuf *image, struct span entry, unsigned field,
                          const struct protobuf *part) {
    AUTO_PROTOBUF struct protobuf file = {0};
    protobuf_put_number(&file, FILE_TYPE, protobuf_find(entry, FILE_TYPE).number);
    protobuf_put_number(&file, FILE_ID, protobuf_find(entry, FILE_ID).number);
    protobuf_put_message(&file, field, part);
    add_entry(image, (struct span){0}, &file);
}

/* CRIU opens an external file through a link in /proc, with the flags that it was first opened
 * with. */
static void add_regular(struct protobuf *image, struct span entry) {
    AUTO_PROTOBUF struct protobuf regular = {0};
    struct span old = protobuf_find(entry, FILE_REGULAR).bytes;
    protobuf_append(&regular, old.data, old.size);
    if (protobuf_find(old, REGULAR_EXTERNAL).number)
        protobuf_put_number(&regular, REGULAR_FLAGS,
                            protobuf_find(old, REGULAR_FLAGS).number & ~(uint64_t)O_NOFOLLOW);
    add_with_part(image, entry, FILE_REGULAR, &regular);
}

/* A named file may be mapped as well, and does no harm if nothing refers to it. Others must go. */
static int rewire_files(int folder, const json_t *replaced, unsigned slot_count) {
    AUTO_PROTOBUF struct protobuf old = {0}, new = {0};
    TRY(image_load(folder, "files.img", &old));
    protobuf_append(&new, old.data, IMAGE_HEADER_BYTES);
    for (struct span rest = image_entries(&old), entry; protobuf_next_entry(&rest, &entry);)
        if (protobuf_find(entry, FILE_TYPE).number == TYPE_REGULAR)
            add_regular(&new, entry);
        else if (!json_object_get(replaced, number_text(protobuf_find(entry, FILE_ID).number).text))
            add_entry(&new, entry, &(struct protobuf){0});
    for (unsigned slot = 0; slot < slot_count; slot++)
        add_slot(&new, slot);
    return image_save(folder, "files.img", &new);
}

int image_edit_descriptors(int folder, const struct descriptor_edit *edits, size_t count,
                           unsigned slot_count) {
    AUTO_JSON json_t *replaced = json_object();
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && edits[end].inner_pid == edits[first].inner_pid)
            end++;
        TRY(rewire_process(folder, edits + first, end - first, replaced));
    }
    return rewire_files(folder, replaced, slot_count);
}

/* Each field of an entry is the id of a process, a thread, a group or a session. */
int image_edit_last_pid(int folder, pid_t *ret_pid) {
    AUTO_PROTOBUF struct protobuf image = {0};
    TRY(image_load(folder, "pstree.img", &image));
    uint64_t lowest = UINT64_MAX, highest = 1;
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);)
        for (struct field field; protobuf_next(&entry, &field);)
            if (field.number > 1) {
                lowest = MIN(lowest, field.number);
                highest = MAX(highest, field.number);
            }
    *ret_pid = lowest > PIDS_FOR_CRIU ? 1 : (pid_t)highest;
    return 0;
}

int image_edit_list_connections(int folder, json_t *inodes) {
    AUTO_PROTOBUF struct protobuf image = {0};
    AUTO_JSON json_t *inside = json_object();
    TRY(image_load(folder, "files.img", &image));
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        struct span socket = protobuf_find(entry, FILE_UNIX).bytes;
        if (!(protobuf_find(socket, UNIX_FLAGS).number & FLAG_OUTSIDE))
            json_put(inside, number_text(protobuf_find(socket, UNIX_INODE).number).text,
                     json_true());
    }
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        struct span socket = protobuf_find(entry, FILE_UNIX).bytes;
        uint64_t peer = protobuf_find(socket, UNIX_PEER).number;
        bool awaits_replies = protobuf_find(socket, UNIX_TYPE).number == SOCK_DGRAM &&
                              protobuf_find(socket, UNIX_NAME).bytes.size;
        if (peer && !awaits_replies && !json_object_get(inside, number_text(peer).text))
            json_put(inodes, number_text(protobuf_find(socket, UNIX_INODE).number).text,
                     json_true());
    }
    return 0;
}

/* Each packet's bytes follow its entry. */
static int list_queues(int folder, json_t *ids) {
    AUTO_PROTOBUF struct protobuf image = {0};
    if (faccessat(folder, "sk-queues.img", F_OK, 0) < 0)
        return 0;
    TRY(image_load(folder, "sk-queues.img", &image));
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        if (protobuf_find(entry, PACKET_FILES).id)
            return fail(OUTCOME_RETRY, "the program has yet to receive a file that was sent to it "
                                       "during the dump; try again when it has");
        size_t size = MIN(protobuf_find(entry, PACKET_SIZE).number, rest.size);
        json_put(ids, number_text(protobuf_find(entry, PACKET_SOCKET).number).text, json_true());
        rest = (struct span){rest.data + size, rest.size - size};
    }
    return 0;
}

int image_edit_check_queues(int folder) {
    AUTO_PROTOBUF struct protobuf image = {0};
    AUTO_JSON json_t *queues = json_object(), *inodes = json_object();
    TRY(list_queues(folder, queues));
    TRY(image_load(folder, "files.img", &image));
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        struct span socket = protobuf_find(entry, FILE_UNIX).bytes;
        struct span name = protobuf_find(socket, UNIX_NAME).bytes;
        if (protobuf_find(socket, UNIX_TYPE).number == SOCK_DGRAM && name.size && *name.data &&
            json_object_get(queues, number_text(protobuf_find(entry, FILE_ID).number).text))
            json_put(inodes, number_text(protobuf_find(socket, UNIX_INODE).number).text,
                     json_true());
    }
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        struct span socket = protobuf_find(entry, FILE_UNIX).bytes;
        if (json_object_get(inodes, number_text(protobuf_find(socket, UNIX_PEER).number).text))
            return fail(OUTCOME_RETRY, "the program has yet to read a datagram that was sent to a "
                                       "socket's path; try again when it has");
    }
    return 0;
}

int image_edit_check_memfds(int folder, bool (*is_allowed)(void *context, const struct stat *memfd),
                            void *context) {
    AUTO_PROTOBUF struct protobuf image = {0};
    if (faccessat(folder, "memfd.img", F_OK, 0) < 0)
        return 0;
    TRY(image_load(folder, "memfd.img", &image));
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        struct span name = protobuf_find(entry, MEMFD_NAME).bytes;
        struct stat memfd = {.st_uid = (uid_t)protobuf_find(entry, MEMFD_USER).number,
                             .st_ino = protobuf_find(entry, MEMFD_INODE).number,
                             .st_mode = (mode_t)protobuf_find(entry, MEMFD_MODE).number};
        if (!is_allowed(context, &memfd))
            return fail(OUTCOME_REFUSED,
                        "the program holds another user's shared memory (/memfd:%.*s); have it "
                        "close and unmap that before the dump",
                        (int)name.size, name.data ?: "");
    }
    return 0;
}

/* The inodes of namespaces all have ten digits, so nothing shifts. */
int image_edit_driver_socket(int folder, uint64_t namespace) {
    static const char stem[] = "\0" DRIVERS_SOCKET;
    AUTO_PROTOBUF struct protobuf image = {0};
    struct short_text digits = number_text(namespace);
    size_t length = strlen(digits.text);
    TRY(image_load(folder, "files.img", &image));
    for (char *at = image.data, *end = at + image.size;
         (at = memmem(at, (size_t)(end - at), stem, sizeof stem - 1));) {
        at += sizeof stem - 1;
        if ((size_t)(end - at) > length && at[length] == '-')
            memcpy(at, digits.text, length);
    }
    return image_save(folder, "files.img", &image);
}

/* CRIU makes one if the root's differs from the one that it had itself in the dump. */
int image_edit_new_pid_namespace(int folder) {
    AUTO_PROTOBUF struct protobuf old = {0}, new = {0}, ids = {0}, changes = {0};
    TRY(image_load(folder, "inventory.img", &old));
    const size_t header = sizeof(uint32_t); /* this file has only one magic number */
    struct span rest = {old.data + header, old.size - header}, entry = {0};
    (void)protobuf_next_entry(&rest, &entry);
    struct span own = protobuf_find(entry, INVENTORY_IDS).bytes;
    protobuf_append(&ids, own.data, own.size);
    protobuf_put_number(&ids, IDS_PID_NAMESPACE, INT32_MAX);
    protobuf_put_message(&changes, INVENTORY_IDS, &ids);
    protobuf_append(&new, old.data, header);
    add_entry(&new, entry, &changes);
    return image_save(folder, "inventory.img", &new);
}

/* Gets each field of a file's description, and returns whether that stays. It may add others. */
typedef bool field_edit(const void *context, struct span part, const struct field *field,
                        struct protobuf *edited);

static int edit_files(int folder, unsigned kind, field_edit *edit, const void *context) {
    AUTO_PROTOBUF struct protobuf old = {0}, new = {0};
    TRY(image_load(folder, "files.img", &old));
    protobuf_append(&new, old.data, IMAGE_HEADER_BYTES);
    for (struct span rest = image_entries(&old), entry; protobuf_next_entry(&rest, &entry);) {
        AUTO_PROTOBUF struct protobuf edited = {0};
        struct span part = protobuf_find(entry, kind).bytes, fields = part;
        struct field field;
        for (const char *at = fields.data; protobuf_next(&fields, &field); at = fields.data)
            if (edit(context, part, &field, &edited))
                protobuf_append(&edited, at, (size_t)(fields.data - at));
        if (edited.size)
            add_with_part(&new, entry, kind, &edited);
        else
            add_entry(&new, entry, &edited);
    }
    return image_save(folder, "files.img", &new);
}

static bool edit_epoll(const void *inode, struct span part, const struct field *field,
                       struct protobuf *edited) {
    (void)part, (void)edited;
    return field->id != EPOLL_TARGET ||
           protobuf_find(field->bytes, TARGET_INODE).number != *(const uint64_t *)inode;
}

int image_edit_stop_polling(int folder, uint64_t inode) {
    return edit_files(folder, FILE_EPOLL, edit_epoll, &inode);
}

static bool edit_regular(const void *ends, struct span part, const struct field *field,
                         struct protobuf *edited) {
    if (field->id != REGULAR_POSITION)
        return field->id != REGULAR_SIZE && field->id != REGULAR_MODE;
    struct span name = protobuf_find(part, REGULAR_NAME).bytes;
    const json_t *end = name.size ? json_object_getn(ends, name.data, name.size) : NULL;
    if (!end || field->number != protobuf_find(part, REGULAR_SIZE).number ||
        (protobuf_find(part, REGULAR_FLAGS).number & O_ACCMODE) == O_RDONLY)
        return true;
    protobuf_put_number(edited, REGULAR_POSITION, (uint64_t)json_integer_value(end));
    return false;
}

int image_edit_file_ends(int folder, const json_t *ends) {
    return edit_files(folder, FILE_REGULAR, edit_regular, ends);
}

/* An address is one or four fields, each with four of its bytes. */
static struct in6_addr read_host(struct span part, unsigned id, size_t *ret_words) {
    struct in6_addr host = {0};
    *ret_words = 0;
    for (struct field word; protobuf_next(&part, &word);)
        if (word.id == id && *ret_words < COUNT_OF(host.s6_addr32))
            host.s6_addr32[(*ret_words)++] = (uint32_t)word.number;
    return *ret_words == 1 ? ipv4_mapped(host.s6_addr32[0]) : host;
}

static void put_host(struct protobuf *edited, unsigned id, struct in6_addr host, size_t words) {
    for (size_t i = COUNT_OF(host.s6_addr32) - words; i < COUNT_OF(host.s6_addr32); i++)
        protobuf_put_number(edited, id, host.s6_addr32[i]);
}

/* A UDP socket may be connected to another of the tree's, and then follows it. */
static bool edit_inet(const void *moves, struct span part, const struct field *field,
                      struct protobuf *edited) {
    if (field->id != INET_SOURCE_PORT)
        return field->id != INET_DESTINATION_PORT && field->id != INET_SOURCE &&
               field->id != INET_DESTINATION;
    size_t words, peer_words;
    int type = (int)protobuf_find(part, INET_TYPE).number;
    struct in6_addr host = read_host(part, INET_SOURCE, &words);
    struct endpoint peer = {read_host(part, INET_DESTINATION, &peer_words),
                            (uint16_t)protobuf_find(part, INET_DESTINATION_PORT).number};
    if (type == SOCK_DGRAM && IN6_ARE_ADDR_EQUAL(&host, &peer.host))
        peer = (struct endpoint){address_moves_host(moves, host),
                                 address_moves_port(moves, type, peer.port)};
    protobuf_put_number(edited, INET_SOURCE_PORT,
                        address_moves_port(moves, type, (uint16_t)field->number));
    protobuf_put_number(edited, INET_DESTINATION_PORT, peer.port);
    struct endpoint own = {address_moves_host(moves, host), (uint16_t)field->number};
    const struct address_moves *all = moves;
    for (const struct address_move *it = all->items; it < all->items + all->count; it++)
        if (own.port && it->type == type && endpoints_are_equal(it->from, own))
            own.host = it->to.host;
    put_host(edited, INET_SOURCE, own.host, words);
    put_host(edited, INET_DESTINATION, peer.host, peer_words);
    return false;
}

/* An accepted connection has its listener's name too, and CRIU unlinks every name that it meets. */
static bool edit_unix(const void *moves, struct span part, const struct field *field,
                      struct protobuf *edited) {
    if (field->id != UNIX_NAME && field->id != UNIX_NAME_FOLDER)
        return true;
    struct span name = protobuf_find(part, UNIX_NAME).bytes;
    struct span folder = protobuf_find(part, UNIX_NAME_FOLDER).bytes;
    char text[SOCKET_PATH_BYTES];
    socket_path_text(name.data ?: "", name.size, text);
    AUTO_FREE char *path =
        text_format("%.*s%s%s", (int)folder.size, folder.data ?: "", folder.size ? "/" : "", text);
    const char *moved = address_moves_path(moves, path);
    if (moved && field->id == UNIX_NAME) {
        struct sockaddr_un address;
        size_t size = socket_path_address(moved, &address) - sizeof(sa_family_t) + (*moved == '/');
        protobuf_put_message(edited, UNIX_NAME, &(struct protobuf){address.sun_path, size, size});
    }
    return !moved;
}

int image_edit_move_sockets(int folder, const struct address_moves *moves) {
    TRY(edit_files(folder, FILE_INET, edit_inet, moves));
    return edit_files(folder, FILE_UNIX, edit_unix, moves);
}

int image_edit_each_watch(int folder, int (*visit)(void *context, const char *path),
                          void *context) {
    AUTO_PROTOBUF struct protobuf image = {0};
    TRY(image_load(folder, "files.img", &image));
    for (struct span rest = image_entries(&image), entry; protobuf_next_entry(&rest, &entry);) {
        struct span fields = protobuf_find(entry, FILE_INOTIFY).bytes;
        for (struct field field; protobuf_next(&fields, &field);) {
            if (field.id != INOTIFY_WATCH)
                continue;
            struct span name =
                protobuf_find(protobuf_find(field.bytes, WATCH_HANDLE).bytes, HANDLE_PATH).bytes;
            AUTO_FREE char *path = name.size ? must(strndup(name.data, name.size)) : NULL;
            TRY(visit(context, path));
        }
    }
    return 0;
}
