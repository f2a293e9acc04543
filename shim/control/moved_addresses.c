#include "shim/control/moved_addresses.h"

#include <dlfcn.h>

#include "common/base/util.h"
#include "common/protocol/address_move.h"
#include "shim/core/notices.h"

#define EXPORT UNSANITIZED __attribute__((visibility("default")))

typedef int socket_call(int fd, const struct sockaddr *address, socklen_t size);

static struct notices moves; /* in pairs, the oldest first */

void moved_addresses_on_signal(const siginfo_t *info) {
    union address_move_signal signal = {*info};
    notices_add(&moves, info->si_errno, &signal.endpoint, sizeof signal.endpoint);
}

UNSANITIZED static socket_call *find(socket_call *_Atomic *next, const char *name) {
    if (!*next)
        *next = (socket_call *)dlsym(RTLD_NEXT, name);
    return *next;
}

static socket_call *_Atomic next_bind, *_Atomic next_connect;

/* dlsym is not safe in a signal handler. */
__attribute__((constructor)) static void find_definitions(void) {
    (void)find(&next_bind, "bind");
    (void)find(&next_connect, "connect");
}

/* Any other port at the old address may be a service that is still there. */
static int call_at_new_address(socket_call *call, int fd, const struct sockaddr *address,
                               socklen_t size) {
    struct sockaddr_storage copy = {0};
    if (size > sizeof copy || !read_if_mapped(&copy, (uintptr_t)address, size))
        return call(fd, address, size);
    for (size_t i = 0; i + 1 < moves.count; i += 2) {
        const struct endpoint *from = (void *)moves.items[i].content,
                              *to = (void *)moves.items[i + 1].content;
        struct endpoint asked = endpoint_of(&copy);
        if (call == next_bind || asked.port >= FIRST_EPHEMERAL_PORT)
            asked.port = 0;
        if (endpoints_are_equal(asked, *from))
            address_set_host(&copy, &to->host);
    }
    return call(fd, (struct sockaddr *)&copy, size);
}

EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
    socket_call *call = find(&next_bind, "bind");
    return moves.count ? call_at_new_address(call, fd, address.__sockaddr__, size)
                       : call(fd, address.__sockaddr__, size);
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
    socket_call *call = find(&next_connect, "connect");
    return moves.count ? call_at_new_address(call, fd, address.__sockaddr__, size)
                       : call(fd, address.__sockaddr__, size);
}
