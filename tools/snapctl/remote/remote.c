#include "tools/snapctl/remote/remote.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/settings/parse_values.h"
#include "common/store/names.h"
#include "common/store/open.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/snapshot/output_format.h"

#define REMOTE_MARKER_PREFIX "gpusnap remote, format "
#define REMOTE_VERSION 1
#define LIST_NAME "files"

/* A prune deletes none of these suffixes, so it does no harm if it is pointed here. */
static const struct {
    const char *folder, *suffix;
} places[REMOTE_KIND_COUNT] = {
    [REMOTE_MARKER] = {".", ""},
    [REMOTE_PACK] = {"packs", ".chunks"},
    [REMOTE_TABLE] = {"tables", ".table"},
    [REMOTE_MAP] = {"maps", ".map"},
    [REMOTE_INFO] = {"snapshots", ".info"},
    [REMOTE_NAME] = {NAMES_FOLDER, NAME_SUFFIX},
};

struct remote_name remote_name(enum remote_kind kind, uint64_t id) {
    struct remote_name name = {REMOTE_MARKER_NAME};
    if (kind != REMOTE_MARKER)
        (void)snprintf(name.text, sizeof name.text, "%s/%016" PRIx64 "%s", places[kind].folder, id,
                       places[kind].suffix);
    return name;
}

uint64_t remote_id_of(const struct snapshot_info *info) {
    return strtoull(info->id, NULL, 16);
}

static int choose_program(struct remote *remote, const char *program) {
    if (!program)
        program = setting_get("GPUSNAP_RCLONE");
    if (program && strchr(program, '/'))
        return parse_path(program, remote->rclone.program);
    COPY_TEXT(remote->rclone.program, program ? program : "rclone");
    return 0;
}

int remote_prepare(struct remote *remote, const char *text, const char *rclone) {
    remote->rclone.address = &remote->address;
    TRY(choose_program(remote, rclone));
    TRY(remote_address_parse(text, &remote->address));
    struct stat status;
    if (!remote->address.is_folder)
        return 0;
    if (stat(remote->address.target, &status) < 0) /* rclone would call any such one empty */
        return errno == ENOENT ? 0 : fail_errno(errno, "cannot reach %s", remote->address.name);
    if (!S_ISDIR(status.st_mode))
        return fail(OUTCOME_USAGE, "%s is not a folder", remote->address.name);
    if (status.st_mode & S_IWOTH)
        print_warning("every user can write to %s, and so could choose what a restore runs; `chmod "
                      "o-w` stops that",
                      remote->address.name);
    return 0;
}

static int compare_files(const void *left, const void *right) {
    const struct remote_file *a = left, *b = right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : (a->id > b->id) - (a->id < b->id);
}

struct remote_file *remote_find(const struct remote *remote, enum remote_kind kind, uint64_t id) {
    return bsearch(&(struct remote_file){.kind = kind, .id = id}, remote->files, remote->file_count,
                   sizeof *remote->files, compare_files);
}

/* Whether the name is one that remote_name() gives. */
static bool parse_name(const char *name, struct remote_file *file) {
    const char *slash = strchr(name, '/');
    file->id = slash ? strtoull(slash + 1, NULL, 16) : 0;
    for (file->kind = 0; file->kind < REMOTE_KIND_COUNT; file->kind++)
        if (strcmp(name, remote_name(file->kind, file->id).text) == 0)
            return true;
    return false;
}

int remote_list(struct remote *remote) {
    const char *words[] = {"lsf",
                           "--recursive",
                           "--files-only",
                           "--max-depth=2",
                           "--format=sp",
                           "--separator=;",
                           "--include=/gpusnap-*",
                           "--include=/packs/*",
                           "--include=/tables/*",
                           "--include=/maps/*",
                           "--include=/snapshots/*",
                           "--include=/names/*",
                           "--",
                           remote->address.target,
                           NULL};
    AUTO_FREE char *text = NULL;
    int result = rclone_run(&remote->rclone, words, (struct gauge){.label = "Listing"}, &text);
    if (result != -OUTCOME_MISSING)
        TRY(result);

    size_t capacity = 0;
    bool is_store = false, has_own_files = false;
    free(TAKE(remote->files));
    remote->file_count = 0;
    TRY(array_reserve(&remote->files, &capacity, 1, sizeof *remote->files));
    for (char *rest = text, *line, *name; (line = strsep(&rest, "\n"));) {
        struct remote_file file = {.size = strtoull(line, &name, 10)};
        is_store |= strcmp(name, ";" MARKER_NAME) == 0;
        if (*name != ';' || !parse_name(name + 1, &file))
            continue;
        TRY(array_reserve(&remote->files, &capacity, remote->file_count + 1, sizeof file));
        remote->files[remote->file_count++] = file;
        has_own_files |= file.kind != REMOTE_NAME;
    }
    if (is_store && !has_own_files)
        return fail(OUTCOME_REFUSED,
                    "%s is a store, not a remote; push to a folder of its own, and pull from there",
                    remote->address.name);
    qsort(remote->files, remote->file_count, sizeof *remote->files, compare_files);
    return 0;
}

static int check_marker(const struct remote *remote) {
    char text[64] = "";
    AUTO_CLOSE int fd = openat(remote->staging.fd, REMOTE_MARKER_NAME, O_RDONLY | O_CLOEXEC);
    if (fd < 0 ? errno != ENOENT : read(fd, text, sizeof text - 1) < 0)
        return fail_errno(errno, "cannot read from %s", remote->staging.path);
    if (!*text)
        return 0;
    bool is_ours = text_starts_with(text, REMOTE_MARKER_PREFIX);
    unsigned long version = is_ours ? strtoul(text + strlen(REMOTE_MARKER_PREFIX), NULL, 10) : 0;
    if (version == 0)
        return fail(OUTCOME_DAMAGED, "%s in %s is damaged; delete it, and a push makes it again",
                    REMOTE_MARKER_NAME, remote->address.name);
    if (version > REMOTE_VERSION)
        return fail(OUTCOME_REFUSED,
                    "the remote %s has format %lu, from a newer gpusnap; this one reads format %d",
                    remote->address.name, version, REMOTE_VERSION);
    return 0;
}

int remote_stage_marker(const struct remote *remote, struct remote_file *ret_file) {
    AUTO_FREE char *text = text_format(REMOTE_MARKER_PREFIX "%d\n", REMOTE_VERSION);
    *ret_file = (struct remote_file){REMOTE_MARKER, .size = strlen(text)};
    return staging_write(&remote->staging, REMOTE_MARKER_NAME, text, strlen(text));
}

/* Under a store's names, the descriptions are listed and found just as a store's snapshots are. */
static int open_listed(struct remote *remote) {
    int folder = remote->staging.fd;
    for (const struct remote_file *file = remote->files; file < remote->files + remote->file_count;
         file++) {
        if (file->kind != REMOTE_INFO)
            continue;
        AUTO_FREE char *name =
            text_format("snapshots/%s", file_name(file->id, SNAPSHOT_SUFFIX).text);
        if (renameat(folder, remote_name(file->kind, file->id).text, folder, name) < 0 &&
            errno != ENOENT)
            return fail_errno(errno, "cannot write to %s", remote->staging.path);
    }
    return store_open_folder(folder, remote->address.name, STORE_READ, &remote->listed);
}

int remote_open(struct remote *remote, const char *store_path, const struct snapshot_info *pushed) {
    TRY(staging_open(&remote->staging, store_path));
    TRY(remote_list(remote));
    AUTO_FREE struct remote_file *wanted = allocate(remote->file_count, sizeof *wanted);
    size_t count = 0;
    for (const struct remote_file *file = remote->files; file < remote->files + remote->file_count;
         file++) {
        bool is_own = pushed && file->id == remote_id_of(pushed);
        if (file->kind == REMOTE_MARKER || file->kind == REMOTE_NAME ||
            (file->kind == REMOTE_INFO && (!pushed || is_own)) ||
            (file->kind == REMOTE_TABLE && pushed) || (file->kind == REMOTE_MAP && is_own))
            wanted[count++] = *file;
    }
    TRY(remote_fetch(remote, &remote->staging, wanted, count, (struct gauge){.label = "Listing"}));
    TRY(check_marker(remote));
    return open_listed(remote);
}

/* What this push or an interrupted one left is kept, unless another has brought it since. */
static void close_incoming(struct remote *remote) {
    AUTO_LISTING struct listing packs =
        listing_read(remote->incoming.fd, places[REMOTE_PACK].folder);
    for (int i = 0; i < packs.count; i++) {
        uint64_t id;
        if (!file_name_parse(packs.entries[i]->d_name, places[REMOTE_PACK].suffix, &id))
            continue;
        if (remote_find(remote, REMOTE_PACK, id))
            (void)unlinkat(remote->incoming.fd, remote_name(REMOTE_PACK, id).text, 0);
        else
            remote->incoming.lasts = true;
    }
    staging_close(&remote->incoming);
}

void remote_hang_up(struct remote *remote) {
    close_incoming(remote);
    store_close(TAKE(remote->listed));
    free(TAKE(remote->files));
    remote->file_count = 0;
    remote->rclone.is_cancelled = false;
    staging_close(&remote->staging);
}

void remote_close(struct remote *remote) {
    remote_hang_up(remote);
    remote_address_free(&remote->address);
}

static int write_list(const struct remote *remote, const struct remote_file *files, size_t count) {
    AUTO_FREE char *text = allocate(count, sizeof(struct remote_name));
    char *end = text;
    for (size_t i = 0; i < count; i++)
        end = stpcpy(stpcpy(end, remote_name(files[i].kind, files[i].id).text), "\n");
    return staging_write(&remote->staging, LIST_NAME, text, (size_t)(end - text));
}

/* Has rclone work on the files that write_list() named. `command` may end early, with NULL. */
static int run_on_list(const struct remote *remote, const char *const command[3], const char *from,
                       const char *to, struct gauge gauge, char **ret_output) {
    AUTO_FREE char *list = text_format("--files-from-raw=%s/" LIST_NAME, remote->staging.path);
    AUTO_FREE char *transfers = text_format("--transfers=%u", remote->transfers);
    const char *words[9] = {0}, *rest[] = {list, transfers, "--", from, to};
    size_t count = 0;
    for (; count < 3 && command[count]; count++)
        words[count] = command[count];
    memcpy(words + count, rest, sizeof rest);
    return rclone_run(&remote->rclone, words, gauge, ret_output);
}

/* rclone delivers nothing of such a file, which would then pass for one that was deleted. */
static int stand_in_for_undecrypted(const struct tmpdir *into, const struct remote_file *files,
                                    size_t count) {
    static const char text[] = "undecrypted";
    print_warning("%s", failure_text());
    for (size_t i = 0; i < count; i++) {
        struct remote_name name = remote_name(files[i].kind, files[i].id);
        if (faccessat(into->fd, name.text, F_OK, 0) < 0)
            TRY(staging_write(into, name.text, text, strlen(text)));
    }
    return 0;
}

int remote_fetch(struct remote *remote, const struct tmpdir *into, const struct remote_file *files,
                 size_t count, struct gauge gauge) {
    if (!count)
        return 0;
    TRY(write_list(remote, files, count));
    /* Our own hashes cover what is fetched, at a fraction of MD5's cost. */
    const char *copy[3] = {"copy", "--ignore-checksum", "--multi-thread-streams=0"};
    int result = run_on_list(remote, copy, remote->address.target, into->path, gauge, NULL);
    TRY(result == -OUTCOME_DAMAGED ? stand_in_for_undecrypted(into, files, count) : result);
    for (size_t i = 0; i < count; i++) {
        remote->received_bytes += files[i].size;
        remote->moved_packs += files[i].kind == REMOTE_PACK;
    }
    return 0;
}

int remote_compare_checksums(struct remote *remote, const struct remote_file *packs, size_t count) {
    const char *list[3] = {"lsf", "--recursive", "--format=hp"};
    AUTO_FREE char *text = NULL;
    TRY(write_list(remote, packs, count));
    TRY(run_on_list(remote, list, remote->address.target, NULL, (struct gauge){.label = "Checking"},
                    &text));
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        const char *checksum = strsep(&line, ";");
        struct remote_file named, *pack;
        if (line && parse_name(line, &named) && (pack = remote_find(remote, named.kind, named.id)))
            pack->matches_id = text_starts_with(checksum, file_name(pack->id, "").text + ID_DIGITS -
                                                              PACK_MD5_DIGITS);
    }
    return 0;
}

static int sync_path(int folder, const char *name) {
    AUTO_CLOSE int fd = openat(folder, name, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? errno : -file_sync(fd);
}

/* Returns 0 or an errno. The files are of one kind. A listing would not follow a link. */
static int commit_kind(const struct remote *remote, int root, const struct remote_file *files,
                       size_t count) {
    const char *place = places[files->kind].folder;
    (void)mkdirat(root, place, 0700);
    AUTO_CLOSE int folder = folder_open_nofollow(root, place);
    int error = folder < 0 ? errno : 0;
    for (size_t i = 0; i < count && !error; i++)
        error = sync_path(remote->incoming.fd, remote_name(files[i].kind, files[i].id).text);
    for (size_t i = 0; i < count && !error; i++) {
        struct remote_name name = remote_name(files[i].kind, files[i].id);
        error = renameat(remote->incoming.fd, name.text, root, name.text) < 0 ? errno : 0;
    }
    return error ? error : -file_sync(folder);
}

/* In a folder, rclone syncs nothing, and before 1.63 it writes over a file that another push has
 * just finished. Nor may a pack that arrived wrong get a name that an older table refers to. */
int remote_commit(const struct remote *remote, const struct remote_file *files, size_t count) {
    if (!remote->address.is_folder || !count)
        return 0;
    AUTO_CLOSE int root = open(remote->address.target, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int error = root < 0 ? errno : 0;
    for (size_t first = 0, end = 0; first < count && !error; first = end) {
        while (end < count && files[end].kind == files[first].kind)
            end++;
        error = commit_kind(remote, root, files + first, end - first);
    }
    if (!error)
        error = -file_sync(root);
    (void)sync_path(root, ".."); /* the folder may be new, and its parent unreadable */
    return error ? fail_errno(error, "cannot put what was sent in its place in %s",
                              remote->address.name)
                 : 0;
}

static int overwrite(const struct remote *remote, const struct remote_file *files, size_t count,
                     const char *to, struct gauge gauge) {
    const char *copy[3] = {"copy", "--ignore-times"};
    TRY(write_list(remote, files, count));
    return run_on_list(remote, copy, remote->staging.path, to, gauge, NULL);
}

/* Where the storage has no checksum, rclone would pass over them for their size. */
static int replace_damaged(const struct remote *remote, const struct remote_file *packs,
                           size_t count, const char *to, struct gauge gauge) {
    AUTO_FREE struct remote_file *damaged = allocate(count, sizeof *damaged);
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        const struct remote_file *there = remote_find(remote, REMOTE_PACK, packs[i].id);
        if (there && there->is_damaged)
            damaged[found++] = packs[i];
    }
    return found ? overwrite(remote, damaged, found, to, gauge) : 0;
}

static int send_packs(const struct remote *remote, const struct remote_file *packs, size_t count,
                      const char *to, struct gauge gauge) {
    const char *from = remote->staging.path;
    /* In a folder, the copy's own check would only read all of it one more time. */
    const char *copy[3] = {"copy", "--checksum",
                           remote->address.is_folder ? "--ignore-checksum" : NULL};
    const char *check[3] = {"check", "--one-way"};
    TRY(replace_damaged(remote, packs, count, to, gauge));
    TRY(write_list(remote, packs, count));
    TRY(run_on_list(remote, copy, from, to, gauge, NULL));
    int result = run_on_list(remote, check, from, to, (struct gauge){.label = "Checking"}, NULL);
    if (result == -OUTCOME_FAILED && strstr(failure_text(), " differ"))
        return fail(OUTCOME_DAMAGED, "what arrived is not what was sent: %s", failure_text());
    return result;
}

static bool was_sent_before(const struct remote *remote, const struct remote_file *pack) {
    struct stat status;
    if (remote->address.is_folder)
        return fstatat(remote->incoming.fd, remote_name(pack->kind, pack->id).text, &status, 0) ==
                   0 &&
               (uint64_t)status.st_size == pack->size;
    const struct remote_file *there = remote_find(remote, pack->kind, pack->id);
    return there && there->size == pack->size && !there->is_damaged;
}

int remote_send(struct remote *remote, const struct remote_file *files, size_t count,
                struct gauge gauge) {
    if (remote->address.is_folder && remote->incoming.fd < 0)
        TRY(staging_open_for_push(&remote->incoming, remote->address.target));
    const char *to = remote->address.is_folder ? remote->incoming.path : remote->address.target;
    bool are_packs = files->kind == REMOTE_PACK;
    for (size_t i = 0; i < count; i++) {
        if (are_packs && was_sent_before(remote, &files[i]))
            continue;
        remote->sent_bytes += files[i].size;
        remote->moved_packs += are_packs;
    }
    return (are_packs ? send_packs : overwrite)(remote, files, count, to, gauge);
}

json_t *remote_report(const struct remote *remote, const struct snapshot_info *info,
                      uint64_t total_ns, json_t *phases) {
    json_t *document = describe_snapshot_json(info);
    json_put(document, "remote", json_text(remote->address.name));
    json_put(document, "moved_bytes", json_count(remote->sent_bytes + remote->received_bytes));
    json_put(document, "sent_bytes", json_count(remote->sent_bytes));
    json_put(document, "received_bytes", json_count(remote->received_bytes));
    json_put(document, "moved_packs", json_count(remote->moved_packs));
    json_put(document, "total_s", json_seconds(total_ns));
    json_put(document, "phases", json_incref(phases));
    return document;
}
