/* Each process that CRIU restores sends its pid and then a userfaultfd, well before it has moved
 * its mappings into place and registered them. That is known to be over when it first faults, as
 * the kernel writes to its rseq area, or else when the post-restore hook runs. Then all its pages
 * are written, which answers any fault on them. Closing the userfaultfd answers the rest: from
 * there on, a page that is missing is one of zeros.
 *
 * So nothing here can stop a process from running on zeros; the hook does. CRIU kills the tree if
 * the hook fails or snapctl dies, and again if it cannot send its last word on the connection. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/image_store.h"
#include "tools/snapctl/criu/pages.h"
#include "tools/snapctl/criu/shared_pages.h"

#define SOCKET_NAME "lazy-pages.socket"

struct target {
    struct lazy_pages *server;
    struct pages pages;
    pid_t pid;      /* as it knows itself */
    pid_t host_pid; /* as snapctl sees it */
    int faults;     /* its userfaultfd, from when it arrives until it is filled */
    bool filled;
};

struct lazy_pages {
    struct snapshot *snapshot;
    const json_t *memories;
    struct target *targets;
    size_t count;
    int listener, connection;
    int stop_event; /* an eventfd, which ends the thread */
    atomic_bool stopping;
    bool running;
    pthread_t thread;
    int result;
    char text[FAILURE_TEXT_MAX];
};

/* The pids that the kernel gives must mean the same in /proc. */
static bool proc_is_ours(void) {
    char link[16] = "";
    return readlink("/proc/self", link, sizeof link - 1) > 0 && strtol(link, NULL, 10) == getpid();
}

bool lazy_pages_is_possible(void) {
    AUTO_CLOSE int faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC);
    return faults >= 0 && proc_is_ours();
}

static int fail_to_fill(const struct target *target, uint64_t address, int error) {
    return fail_errno(error, "cannot write the memory of process %d at 0x%" PRIx64, target->pid,
                      address);
}

/* Where huge pages are always on, each page that CRIU writes brings neighbours of zeros with it. */
static int overwrite_page(const struct target *target, uint64_t address, const void *bytes) {
    AUTO_CLOSE int memory = open(process_path(target->host_pid, "mem").text, O_WRONLY | O_CLOEXEC);
    int error = memory < 0 ? errno : pwrite_all(memory, bytes, PAGE_BYTES, address);
    return error ? fail_to_fill(target, address, error) : 0;
}

static int copy_pages(void *context, const struct page_run *part, const void *bytes) {
    const struct target *target = context;
    if (target->server->stopping)
        return fail(OUTCOME_FAILED, "the restore was cancelled");
    for (uint64_t done = 0, most = part->size; done < part->size;) {
        const char *source = (const char *)bytes + done;
        struct uffdio_copy copy = {.dst = part->address + done,
                                   .src = (uintptr_t)source,
                                   .len = MIN(most, part->size - done)};
        int error = ioctl(target->faults, UFFDIO_COPY, &copy) < 0 ? errno : 0;
        if (copy.copy > 0) {
            done += (uint64_t)copy.copy;
            most = part->size;
        } else if (error == EEXIST) {
            TRY(overwrite_page(target, copy.dst, source));
            done += PAGE_BYTES;
        } else if (error == ENOENT && copy.len > PAGE_BYTES) { /* it spans two mappings */
            most = round_up(copy.len / 2, PAGE_BYTES);
        } else {
            return fail_to_fill(target, copy.dst, error);
        }
    }
    return 0;
}

/* Keeps the first failure. The server then carries on, letting go of each process at once. */
static void note(struct lazy_pages *server, int result) {
    if (result < 0 && server->result == 0) {
        server->result = result;
        (void)snprintf(server->text, sizeof server->text, "%s", failure_text());
    }
}

static void fill(struct target *target) {
    struct lazy_pages *server = target->server;
    if (server->result == 0)
        note(server, pages_copy_out(server->snapshot, &target->pages,
                                    &(struct page_sink){PAGES_LAZY, copy_pages, target}));
    target->filled = true;
    close_pointed(&target->faults);
    if (server->result == 0) /* while CRIU goes on */
        note(server,
             shared_pages_fill(server->snapshot, server->memories, target->pid, target->host_pid));
}

/* Any other event would mean that CRIU moves or drops memory that it has registered. */
static int expect_fault(const struct target *target) {
    struct uffd_msg message;
    if (read(target->faults, &message, sizeof message) < 0)
        return errno == EAGAIN ? 0 : fail_errno(errno, "cannot follow process %d", target->pid);
    if (message.event != UFFD_EVENT_PAGEFAULT)
        return fail(OUTCOME_FAILED, "CRIU changed the mappings of process %d too late (event %#x)",
                    target->pid, message.event);
    return 0;
}

/* Returns the bytes received. A descriptor comes with one byte of its own. */
static ssize_t receive(int connection, void *buffer, size_t size, pid_t *ret_sender, int *ret_fd) {
    union {
        struct cmsghdr aligned;
        char bytes[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(sizeof(int))];
    } control;
    struct msghdr message = {.msg_iov = &(struct iovec){buffer, size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t received = recvmsg(connection, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    for (struct cmsghdr *part = received > 0 ? CMSG_FIRSTHDR(&message) : NULL; part;
         part = CMSG_NXTHDR(&message, part))
        memcpy(part->cmsg_type == SCM_RIGHTS ? ret_fd : ret_sender, CMSG_DATA(part), sizeof(int));
    return received;
}

/* Returns false if the server is stopped first. */
static bool await_input(const struct lazy_pages *server, int fd) {
    struct pollfd fds[] = {{fd, POLLIN, 0}, {server->stop_event, POLLIN, 0}};
    return poll(fds, COUNT_OF(fds), -1) > 0 && fds[0].revents;
}

static int take_faults(struct lazy_pages *server, pid_t pid) {
    pid_t sender = 0;
    AUTO_CLOSE int faults = -1;
    if (await_input(server, server->connection))
        (void)receive(server->connection, &(char){0}, 1, &sender, &faults);
    for (struct target *target = server->targets; target < server->targets + server->count;
         target++)
        if (target->pid == pid && target->faults < 0 && faults >= 0) {
            target->host_pid = sender;
            target->faults = faults;
            faults = -1;
            return 0;
        }
    return fail(OUTCOME_FAILED, "CRIU did not hand over the memory of process %d", pid);
}

static void take_process(struct lazy_pages *server) {
    pid_t pid = 0, sender;
    AUTO_CLOSE int stray = -1;
    if (receive(server->connection, &pid, sizeof pid, &sender, &stray) != sizeof pid)
        close_pointed(&server->connection); /* CRIU has failed, and will say why */
    else if (pid > 0)                       /* a zombie's is negative, and nothing follows it */
        note(server, take_faults(server, pid));
}

static void take_connection(struct lazy_pages *server) {
    server->connection = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC);
    if (server->connection < 0)
        note(server, fail_errno(errno, "cannot accept CRIU's connection"));
    close_pointed(&server->listener);
}

/* Returns false once it is told to stop, and all that CRIU sent before is taken. */
static bool serve_once(struct lazy_pages *server, struct pollfd *fds) {
    size_t count = server->count;
    for (size_t i = 0; i < count; i++)
        fds[i] = (struct pollfd){server->targets[i].faults, POLLIN, 0};
    fds[count] = (struct pollfd){MAX(server->listener, server->connection), POLLIN, 0};
    fds[count + 1] = (struct pollfd){server->stop_event, POLLIN, 0};
    if (poll(fds, count + 2, -1) < 0 && errno != EINTR) {
        note(server, fail_errno(errno, "cannot wait for CRIU"));
        close_pointed(&server->connection);
        return false;
    }

    if (fds[count].revents) {
        (server->listener >= 0 ? take_connection : take_process)(server);
        return true;
    }
    for (size_t i = 0; i < count; i++)
        if (fds[i].revents) {
            note(server, expect_fault(&server->targets[i]));
            fill(&server->targets[i]);
        }
    return !fds[count + 1].revents;
}

static int load_targets(struct lazy_pages *server) {
    size_t i;
    const json_t *memory;
    json_array_foreach(server->memories, i, memory) {
        pid_t pid = (pid_t)json_integer_value(json_object_get(memory, "pid"));
        if (!pid)
            continue;
        struct target *target = &server->targets[server->count++];
        *target = (struct target){.server = server, .pid = pid, .faults = -1};
        TRY(pages_load(server->snapshot, memory, &target->pages));
    }
    return 0;
}

static void *run(void *context) {
    struct lazy_pages *server = context;
    note(server, load_targets(server));
    AUTO_FREE struct pollfd *fds = allocate(server->count + 2, sizeof *fds);
    while (serve_once(server, fds))
        continue;
    for (struct target *target = server->targets; target < server->targets + server->count;
         target++)
        if (target->faults >= 0)
            fill(target);
        else if (!target->filled)
            note(server, fail(OUTCOME_FAILED, "CRIU never asked for the memory of process %d",
                              target->pid));
    return NULL;
}

static int listen_in(struct lazy_pages *server, int folder) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    (void)snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" SOCKET_NAME,
                   folder);
    server->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (server->listener < 0 ||
        setsockopt(server->listener, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) < 0 ||
        bind(server->listener, (struct sockaddr *)&address, sizeof address) < 0 ||
        listen(server->listener, 1) < 0)
        return fail_errno(errno, "cannot listen for CRIU");
    return 0;
}

int lazy_pages_start(struct snapshot *snapshot, const json_t *section, int work_folder,
                     struct lazy_pages **ret_server) {
    const json_t *memories = json_object_get(section, "memories");
    CLEANUP(lazy_pages_free) struct lazy_pages *server = allocate(1, sizeof *server);
    *server =
        (struct lazy_pages){.snapshot = snapshot,
                            .memories = memories,
                            .targets = allocate(json_array_size(memories), sizeof(struct target)),
                            .listener = -1,
                            .connection = -1};
    server->stop_event = eventfd(0, EFD_CLOEXEC);
    if (server->stop_event < 0)
        return fail_errno(errno, "cannot listen for CRIU");
    TRY(listen_in(server, work_folder));
    TRY(thread_start(&server->thread, run, server));
    server->running = true;
    *ret_server = TAKE(server);
    return 0;
}

static void join(struct lazy_pages *server) {
    if (!server->running)
        return;
    (void)eventfd_write(server->stop_event, 1);
    pthread_join(server->thread, NULL);
    server->running = false;
}

int lazy_pages_finish(struct lazy_pages *server) {
    join(server);
    if (server->result == 0)
        return 0;
    close_pointed(&server->connection);
    return fail(-server->result, "%s", server->text);
}

void lazy_pages_free(struct lazy_pages **server) {
    struct lazy_pages *freed = TAKE(*server);
    if (!freed)
        return;
    freed->stopping = true;
    join(freed);
    for (size_t i = 0; i < freed->count; i++)
        pages_free(&freed->targets[i].pages);
    close_pointed(&freed->listener);
    close_pointed(&freed->connection);
    close_pointed(&freed->stop_event);
    free(freed->targets);
    free(freed);
}
