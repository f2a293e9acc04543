#include "tools/snapctl/serve/systemd.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "tools/snapctl/base/output.h"

static int socket_option(int fd, int name) {
    int value = 0;
    (void)getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

int systemd_take_sockets(size_t most, size_t *ret_count) {
    const char *pid = setting_get("LISTEN_PID"), *number = setting_get("LISTEN_FDS");
    *ret_count = 0;
    if (!pid || !number || strtol(pid, NULL, 10) != getpid())
        return 0;
    char *end;
    size_t count = strtoul(number, &end, 10);
    if (*end || count > most)
        return fail(OUTCOME_USAGE, "LISTEN_FDS is '%s', not a number up to %zu", number, most);
    for (int fd = SYSTEMD_FIRST_FD; fd < SYSTEMD_FIRST_FD + (int)count; fd++) {
        if (!socket_option(fd, SO_ACCEPTCONN) || socket_option(fd, SO_TYPE) != SOCK_STREAM)
            return fail(OUTCOME_USAGE,
                        "descriptor %d, of LISTEN_FDS, is not a listening stream socket; the unit "
                        "needs ListenStream= and Accept=no",
                        fd);
        (void)fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
        (void)fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
    *ret_count = count;
    return 0;
}

void systemd_notify(const char *state) {
    const char *path = setting_get("NOTIFY_SOCKET");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!path || strlen(path) >= sizeof address.sun_path)
        return;
    COPY_TEXT(address.sun_path, path);
    if (*path == '@')
        *address.sun_path = '\0';
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    (void)sendto(fd, state, strlen(state), MSG_DONTWAIT, (struct sockaddr *)&address,
                 (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(path)));
}
