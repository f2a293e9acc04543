#include "tests/driver/ticket.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

size_t ipc_object_count;

struct name {
    char text[64];
};

static struct name file_name(const struct ticket *ticket) {
    struct name name;
    (void)snprintf(name.text, sizeof name.text, "simcuda-ipc-%08x-%016lx", ticket->kind,
                   ticket->serial);
    return name;
}

static struct name path_of(const struct ticket *ticket, int64_t fd) {
    struct name path;
    (void)snprintf(path.text, sizeof path.text, "/proc/%d/fd/%ld", ticket->pid, fd);
    return path;
}

CUresult ticket_issue(enum ticket_kind kind, struct ticket *ret_ticket) {
    static uint64_t last_serial;
    last_serial = MAX(last_serial + 1, realtime_ns());
    struct ticket ticket = {.kind = kind, .pid = getpid(), .serial = last_serial};
    AUTO_CLOSE int fd = memfd_create(file_name(&ticket).text, MFD_CLOEXEC);
    REQUIRE(ftruncate(fd, PAGE_BYTES) == 0, MAP_FAILED);
    ticket.fd = fd;
    fd = -1;
    *ret_ticket = ticket;
    return CUDA_SUCCESS;
}

void ticket_revoke(const struct ticket *ticket) {
    close((int)ticket->fd);
}

void ticket_to_handle(const struct ticket *ticket, char handle[CU_IPC_HANDLE_SIZE]) {
    memset(handle, 0, CU_IPC_HANDLE_SIZE);
    memcpy(handle, ticket, sizeof *ticket);
}

int ticket_open_beside(const struct ticket *ticket, int64_t fd) {
    return open(path_of(ticket, fd).text, O_RDWR | O_CLOEXEC);
}

static bool is_current(const struct ticket *ticket) {
    char target[128] = "";
    return readlink(path_of(ticket, ticket->fd).text, target, sizeof target - 1) > 0 &&
           strstr(target, file_name(ticket).text);
}

CUresult ticket_open(const char handle[CU_IPC_HANDLE_SIZE], enum ticket_kind kind,
                     struct ticket *ret_ticket, int *ret_fd) {
    memcpy(ret_ticket, handle, sizeof *ret_ticket);
    REQUIRE(ret_ticket->kind == kind, INVALID_VALUE);
    REQUIRE(is_current(ret_ticket), INVALID_HANDLE);
    REQUIRE(ret_ticket->pid != getpid(), INVALID_CONTEXT);
    *ret_fd = ticket_open_beside(ret_ticket, ret_ticket->fd);
    /* Again, as the exporter may have closed it meanwhile. */
    if (!is_current(ret_ticket))
        close_pointed(ret_fd);
    return *ret_fd < 0 ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}
