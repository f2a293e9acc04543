#include "tools/snapctl/process/descriptors_restore.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/settings/settings.h"
#include "tools/snapctl/base/as_user.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/image_edit.h"
#include "tools/snapctl/process/connections_restore.h"
#include "tools/snapctl/process/files_set_aside.h"
#include "tools/snapctl/snapshot/metadata.h"

/* Each of these returns a descriptor, or -1 with errno set. */

static int open_nothing(void) {
    return open("/dev/null", O_RDWR | O_CLOEXEC);
}

static int open_file(const json_t *slot, int flags) {
    AUTO_FREE char *path = path_from_json(json_object_get(slot, "path"));
    bool readable = json_is_true(json_object_get(slot, "readable"));
    int fd = path ? owner_open(slot, path, flags | (readable ? O_RDWR : O_WRONLY)) : -1;
    if (fd >= 0 && readable)
        (void)lseek(fd, (off_t)json_number(slot, "offset"), SEEK_SET);
    return fd;
}

/* The copy goes on from where the file then ended, and must garble no one's later bytes. */
static int open_output(const json_t *slot) {
    AUTO_FREE char *path = path_from_json(json_object_get(slot, "path"));
    AUTO_CLOSE int old = path ? owner_open(slot, path, O_RDONLY) : -1;
    uint64_t size = json_number(slot, "size");
    int fd = -1;
    if (old >= 0 && file_is_being_written(old))
        fd = aside_fork(slot, path, old, size);
    else if (old >= 0 && (fd = open_file(slot, 0)) >= 0 && aside_cut(slot, path, old, fd, size) < 0)
        close_pointed(&fd);
    if (fd >= 0 && lseek(fd, (off_t)json_number(slot, "offset"), SEEK_SET) < 0)
        close_pointed(&fd);
    return fd;
}

/* NVML in a forked worker goes through the GPU devices that it inherited, and new ones will do.
 * Another host may lack some. */
static int open_device(const json_t *slot) {
    AUTO_FREE char *path = path_from_json(json_object_get(slot, "path"));
    int flags = (int)json_number(slot, "flags") & (O_ACCMODE | O_PATH);
    int fd = path ? owner_open(slot, path, flags) : -1;
    return fd >= 0 ? fd : open_nothing();
}

static int open_closed_connection(const json_t *slot) {
    int ends[2], type = (int)json_number(slot, "type") | SOCK_CLOEXEC;
    if (json_is_true(json_object_get(slot, "nonblocking")))
        type |= SOCK_NONBLOCK;
    if (socketpair(AF_UNIX, type, 0, ends) < 0)
        return -1;
    close_pointed(&ends[1]);
    return ends[0];
}

static int open_new_log(struct slots *slots) {
    if (slots->made_output)
        return open(slots->output, O_WRONLY | O_APPEND | O_CLOEXEC);
    char state[PATH_MAX];
    const char *setting = setting_get("XDG_STATE_HOME");
    if (parse_path(setting ? setting : "~/.local/state", state) < 0)
        COPY_TEXT(state, "/var/tmp");
    const char *const folders[] = {state, "/var/tmp"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        AUTO_FREE char *path = text_format("%s/gpusnap%c%s-XXXXXX.log", folders[i], i ? '-' : '/',
                                           snapshot_info(slots->snapshot)->id);
        make_parents(path);
        int fd = mkostemps(path, (int)strlen(".log"), O_APPEND | O_CLOEXEC);
        if (fd >= 0) {
            free(slots->output);
            slots->output = TAKE(path);
            slots->made_output = true;
            return fd;
        }
    }
    return -1;
}

/* Whoever reads a pipe waits for its end, and a copy that lost its reader would be harmed. A file
 * that gets our JSON must hold nothing else. */
static bool can_be_left_with_copy(int fd) {
    struct stat status;
    return isatty(fd) ||
           (!output_is_json() && fstat(fd, &status) == 0 && !S_ISFIFO(status.st_mode) &&
            !S_ISSOCK(status.st_mode) && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY);
}

static int open_standard(struct slots *slots, const json_t *slot) {
    int stream = (int)json_number(slot, "fd");
    if (slots->foreground)
        return fcntl(stream, F_DUPFD_CLOEXEC, 0);
    if (stream == STDIN_FILENO || json_is_true(json_object_get(slot, "discarded")))
        return open_nothing();
    int fd = open_file(slot, O_APPEND | O_CREAT);
    if (fd >= 0 && !slots->output)
        slots->output = path_from_json(json_object_get(slot, "path"));
    if (fd >= 0)
        return fd;
    return can_be_left_with_copy(stream) ? fcntl(stream, F_DUPFD_CLOEXEC, 0) : open_new_log(slots);
}

static int open_slot(struct slots *slots, const json_t *slot, struct loader *loader) {
    const char *kind = json_string_value(json_object_get(slot, "kind"));
    errno = EINVAL;
    if (!kind)
        return -1;
    if (strcmp(kind, "lifeline") == 0)
        return loader_take_lifeline(loader, json_number(slot, "member"));
    if (strcmp(kind, "standard") == 0)
        return open_standard(slots, slot);
    if (strcmp(kind, "log") == 0)
        return open_file(slot, O_APPEND | O_CREAT);
    if (strcmp(kind, "output") == 0)
        return open_output(slot);
    if (strcmp(kind, "closed") == 0)
        return open_closed_connection(slot);
    if (strcmp(kind, "device") == 0)
        return open_device(slot);
    if (strcmp(kind, "zeros") == 0)
        return open("/dev/zero", O_RDWR | O_CLOEXEC);
    return strcmp(kind, "nothing") == 0 ? open_nothing() : -1;
}

static bool can_be_polled(int fd) {
    AUTO_CLOSE int epoll = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){0}) == 0;
}

int slots_fill(struct slots *slots, const json_t *section, struct loader *loader,
               struct session *session, int image_folder) {
    CLEANUP(links_close) json_t *waiting = json_object();
    for (unsigned i = 0; i < json_array_size(section); i++) {
        const json_t *slot = json_array_get(section, i);
        AUTO_CLOSE int fd = -1;
        if (json_object_get(slot, "peer"))
            TRY(link_open(slots->snapshot, slot, section, waiting, &fd));
        else
            fd = open_slot(slots, slot, loader);
        if (fd < 0) {
            int error = errno;
            AUTO_FREE char *path = path_from_json(json_object_get(slot, "path"));
            return fail_errno(error, "cannot open %s for the copy", path ? path : "a descriptor");
        }
        if (json_object_get(slot, "fd") && !can_be_polled(fd))
            TRY(rewire_stop_polling(image_folder, json_number(slot, "inode")));
        /* A mapping has no descriptor to rewire, so it goes by CRIU's own key. */
        const char *key = json_string_value(json_object_get(slot, "key"));
        TRY(session_inherit(session, key ? key : slot_key(i).text, fd));
    }
    return 0;
}
