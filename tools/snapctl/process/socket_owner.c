#include "tools/snapctl/process/socket_owner.h"

#include <netinet/tcp.h>
#include <unistd.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/process/tcp_table.h"

/* Adds each socket's name as a link in /proc has it. With no `remote`, it seeks listeners. */
static void list_matches(pid_t pid, struct endpoint local, const struct endpoint *remote,
                         json_t *sockets) {
    AUTO_TCP_TABLE struct tcp_table table = tcp_table_read(pid);
    for (const struct tcp_socket *it = table.items; it < tcp_table_end(&table); it++) {
        bool matches = remote ? endpoints_are_equal(it->local, local) &&
                                    endpoints_are_equal(it->remote, *remote)
                              : it->state == TCP_LISTEN && endpoint_covers(it->local, local);
        if (matches && it->inode)
            json_put(sockets, short_text("socket:[%s]", number_text(it->inode).text).text,
                     json_true());
    }
}

static void drop_those_of(pid_t pid, json_t *sockets) {
    AUTO_LISTING struct listing fds = listing_read(AT_FDCWD, process_path(pid, "fd").text);
    for (int i = 0; i < fds.count; i++) {
        struct short_text target = {0};
        if (readlinkat(fds.fd, fds.entries[i]->d_name, target.text, sizeof target.text - 1) > 0)
            (void)json_object_del(sockets, target.text);
    }
}

static struct socket_owners find(pid_t root, struct endpoint local, const struct endpoint *remote) {
    AUTO_JSON json_t *sockets = json_object();
    list_matches(root, local, remote, sockets);
    size_t count = json_object_size(sockets);
    CLEANUP(process_list_free) struct process_list all = {0};
    if (count)
        (void)process_list_read(&all);
    for (size_t i = 0; i < all.count; i++)
        if (process_is_under(&all, &all.items[i], root))
            drop_those_of(all.items[i].pid, sockets);
    return (struct socket_owners){count - json_object_size(sockets), json_object_size(sockets)};
}

struct socket_owners socket_find_listeners(pid_t root, const struct sockaddr *address) {
    return find(root, endpoint_destination(endpoint_of(address)), NULL);
}

struct socket_owners socket_find_peer(pid_t root, int fd) {
    union ip_address ours = {.any = {0}}, theirs = {.any = {0}};
    (void)getsockname(fd, &ours.any, &(socklen_t){sizeof ours});
    (void)getpeername(fd, &theirs.any, &(socklen_t){sizeof theirs});
    struct endpoint remote = endpoint_of(&ours);
    return find(root, endpoint_of(&theirs), &remote);
}
