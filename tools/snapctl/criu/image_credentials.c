#include "tools/snapctl/criu/image_credentials.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/seccomp.h>
#include <signal.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/confinement.h"
#include "tools/snapctl/criu/image_edit.h"

/* The numbers of CRIU's core.proto, creds.proto, mm.proto, pstree.proto, rseq.proto,
 * sa.proto and seccomp.proto. */
enum {
    CORE_TASK = 3,
    CORE_THREAD = 5,
    TASK_LOGIN_UID = 13,
    TASK_ACTIONS = 15,
    THREAD_CREDENTIALS = 10,
    THREAD_SECCOMP_MODE,
    THREAD_SECCOMP_FILTER,
    THREAD_RSEQ = 15,
};
enum {
    ACTION_HANDLER = 1,
    ACTION_FLAGS,
    ACTION_RESTORER,
    ACTION_MASK,
};
enum {
    RSEQ_ADDRESS = 1,
    RSEQ_SIZE,
    RSEQ_SIGNATURE,
};
enum {
    CREDS_EFFECTIVE_USER = 3,
    CREDS_EFFECTIVE_GROUP,
    CREDS_LAST_ID = 8, /* users are odd, and groups even */
    CREDS_INHERITABLE,
    CREDS_PERMITTED,
    CREDS_EFFECTIVE,
    CREDS_BOUNDING,
    CREDS_SECURE_BITS,
    CREDS_GROUPS,
    CREDS_LABEL,
    CREDS_NO_NEW_PRIVS = 18,
    CREDS_AMBIENT,
};
enum {
    MM_DUMPABLE = 15,
    PSTREE_PID = 1,
    PSTREE_THREADS = 5,
};
enum {
    SECCOMP_FILTERS = 1,
    FILTER_PROGRAM = 1,
    FILTER_PREVIOUS,
    FILTER_FLAGS,
};

#define NO_ADDRESS (1ULL << 63)

struct fitting {
    int folder;
    const struct caller *whose; /* NULL for root */
    struct protobuf filters;    /* the image's table of them, and what has been added */
    uint64_t filter_count;
    struct protobuf users; /* the items of a struct users */
};

static struct span first_entry(const struct protobuf *image) {
    struct span rest = image_entries(image), entry = {0};
    (void)protobuf_next_entry(&rest, &entry);
    return entry;
}

/* As the only one, after the old file's header. */
static int save_entry(int folder, const char *name, const struct protobuf *old,
                      const struct protobuf *entry) {
    AUTO_PROTOBUF struct protobuf new = {0};
    protobuf_append(&new, old->data, IMAGE_HEADER_BYTES);
    protobuf_append(&new, &(uint32_t){(uint32_t)entry->size}, sizeof(uint32_t));
    protobuf_append(&new, entry->data, entry->size);
    return image_save(folder, name, &new);
}

static void fitting_free(struct fitting *fitting) {
    protobuf_free(&fitting->filters);
    protobuf_free(&fitting->users);
}

static struct span filter_at(const struct fitting *fitting, uint64_t index) {
    struct span filters = {fitting->filters.data, fitting->filters.size};
    for (struct field field; protobuf_next(&filters, &field);)
        if (!index--)
            return field.bytes;
    return (struct span){0};
}

/* Whether the chain that ends at `last` has that program. Clears `passes_on` unless the thread
 * gives all of its chain to the others. */
static bool has_filter(const struct fitting *fitting, struct field last, struct span program,
                       bool *passes_on) {
    bool found = false;
    for (uint64_t steps = 0; last.id && steps < fitting->filter_count; steps++) {
        struct span filter = filter_at(fitting, last.number);
        struct span its = protobuf_find(filter, FILTER_PROGRAM).bytes;
        found |= its.size == program.size && memcmp(its.data, program.data, its.size) == 0;
        *passes_on &= protobuf_find(filter, FILTER_FLAGS).number & SECCOMP_FILTER_FLAG_TSYNC;
        last = protobuf_find(filter, FILTER_PREVIOUS);
    }
    return found;
}

/* Adds those of the caller's that the thread lacks; runc compiles one profile in several ways. A
 * main thread may pass its filters on to the others, which then have none in the image. */
static void add_filters(struct fitting *fitting, struct span old, struct protobuf *thread,
                        bool *ret_passes_on) {
    uint64_t mode = protobuf_find(old, THREAD_SECCOMP_MODE).number;
    struct field last = protobuf_find(old, THREAD_SECCOMP_FILTER);
    *ret_passes_on = mode == SECCOMP_MODE_FILTER;
    if (mode != SECCOMP_MODE_FILTER)
        last.id = 0;
    for (size_t i = 0; i < json_array_size(fitting->whose->filters); i++) {
        const json_t *wanted = json_array_get(fitting->whose->filters, i);
        struct span program = {json_string_value(wanted), json_string_length(wanted)};
        if (has_filter(fitting, last, program, ret_passes_on) || mode == SECCOMP_MODE_STRICT)
            continue;
        AUTO_PROTOBUF struct protobuf filter = {0};
        protobuf_put_message(&filter, FILTER_PROGRAM,
                             &(struct protobuf){(char *)program.data, program.size, program.size});
        if (last.id)
            protobuf_put_number(&filter, FILTER_PREVIOUS, last.number);
        protobuf_put_number(&filter, FILTER_FLAGS, *ret_passes_on ? SECCOMP_FILTER_FLAG_TSYNC : 0);
        protobuf_put_message(&fitting->filters, SECCOMP_FILTERS, &filter);
        last = (struct field){.id = THREAD_SECCOMP_FILTER, .number = fitting->filter_count++};
        protobuf_put_number(thread, THREAD_SECCOMP_MODE, SECCOMP_MODE_FILTER);
        protobuf_put_number(thread, THREAD_SECCOMP_FILTER, last.number);
    }
}

/* With none in the image, a copy has CRIU's, which is ours. */
static int check_label(const struct caller *whose, struct span label) {
    AUTO_FREE char *text =
        label.size ? must(strndup(label.data, label.size)) : must(strdup(whose->own_label));
    if (strcmp(text, whose->label) == 0)
        return 0;
    return fail(OUTCOME_REFUSED,
                "a copy would have the security label %s, and you have %s; start the program cold",
                text, whose->label);
}

static void put_credentials(const struct credentials *its, struct span label,
                            struct protobuf *thread) {
    AUTO_PROTOBUF struct protobuf new = {0};
    for (unsigned id = 1; id <= CREDS_LAST_ID; id++)
        protobuf_put_number(&new, id, id % 2 ? its->uid : its->gid);
    for (unsigned id = CREDS_INHERITABLE; id <= CREDS_BOUNDING; id++) {
        uint64_t set = id == CREDS_BOUNDING ? its->bounding_set : 0;
        protobuf_put_number(&new, id, (uint32_t)set);
        protobuf_put_number(&new, id, set >> 32);
    }
    protobuf_put_number(&new, CREDS_SECURE_BITS, 0);
    for (size_t i = 0; i < its->group_count; i++)
        protobuf_put_number(&new, CREDS_GROUPS, its->groups[i]);
    if (label.size)
        protobuf_put_message(&new, CREDS_LABEL,
                             &(struct protobuf){(char *)label.data, label.size, label.size});
    protobuf_put_number(&new, CREDS_NO_NEW_PRIVS, true);
    protobuf_put_message(thread, THREAD_CREDENTIALS, &new);
}

static void copy_without(struct span message, uint64_t dropped, struct protobuf *copy) {
    struct field field;
    for (const char *at = message.data; protobuf_next(&message, &field); at = message.data)
        if (!(dropped >> MIN(field.id, 63) & 1))
            protobuf_append(copy, at, (size_t)(message.data - at));
}

/* Each signal stays caught, but would end the process. The list lacks the two that cannot be
 * caught. CRIU sets the one for SIGCHLD only when it has blocked them all. */
static void withhold_handlers(struct span old, struct protobuf *task, struct withheld *withheld) {
    int signal = 0;
    for (struct field field; protobuf_next(&old, &field) && signal < SIGNAL_COUNT;) {
        if (field.id != TASK_ACTIONS)
            continue;
        signal += signal + 1 == SIGKILL || signal + 1 == SIGSTOP ? 2 : 1;
        struct raw_action action = {protobuf_find(field.bytes, ACTION_HANDLER).number,
                                    protobuf_find(field.bytes, ACTION_FLAGS).number,
                                    protobuf_find(field.bytes, ACTION_RESTORER).number,
                                    protobuf_find(field.bytes, ACTION_MASK).number};
        AUTO_PROTOBUF struct protobuf new = {0};
        if (action.handler > (uintptr_t)SIG_IGN && signal != SIGCHLD) {
            withheld->actions[signal - 1] = action;
            for (unsigned id = ACTION_HANDLER; id <= ACTION_MASK; id++)
                protobuf_put_number(&new, id, id == ACTION_HANDLER ? NO_ADDRESS : 0);
        } else {
            protobuf_append(&new, field.bytes.data, field.bytes.size);
        }
        protobuf_put_message(task, TASK_ACTIONS, &new);
    }
}

static int make_undumpable(int folder, uint64_t pid, struct withheld *withheld) {
    AUTO_PROTOBUF struct protobuf old = {0}, memory = {0};
    struct short_text name = short_text("mm-%u.img", (unsigned)pid);
    TRY(image_load(folder, name.text, &old));
    struct span entry = first_entry(&old);
    withheld->is_dumpable = protobuf_find(entry, MM_DUMPABLE).number == 1;
    protobuf_append(&memory, entry.data, entry.size);
    protobuf_put_number(&memory, MM_DUMPABLE, 0);
    return save_entry(folder, name.text, &old, &memory);
}

static int add_file(int folder, const char *name, const void *bytes, size_t size) {
    AUTO_CLOSE int fd = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int error = fd < 0 ? errno : pwrite_all(fd, bytes, size, 0);
    return error ? fail_errno(error, "cannot add to CRIU's image") : 0;
}

static void add_user(struct protobuf *users, uint64_t pid, struct span creds) {
    struct credentials its = {.pid = (pid_t)pid,
                              .uid = (uid_t)protobuf_find(creds, CREDS_EFFECTIVE_USER).number,
                              .gid = (gid_t)protobuf_find(creds, CREDS_EFFECTIVE_GROUP).number};
    for (struct field field; protobuf_next(&creds, &field);)
        if (field.id == CREDS_GROUPS && its.group_count < CALLER_GROUPS_MAX)
            its.groups[its.group_count++] = (gid_t)field.number;
    if (its.uid != 0)
        protobuf_append(users, &its, sizeof its);
}

static int give_callers_rights(struct fitting *fitting, struct span old, struct protobuf *thread,
                               bool *has_filters) {
    struct span label =
        protobuf_find(protobuf_find(old, THREAD_CREDENTIALS).bytes, CREDS_LABEL).bytes;
    TRY(check_label(fitting->whose, label));
    put_credentials(&fitting->whose->credentials, label, thread);
    if (!*has_filters)
        add_filters(fitting, old, thread, has_filters);
    return 0;
}

/* Returns 1 for a zombie, which runs none of the program's code. */
static int fit_thread(struct fitting *fitting, uint64_t id, bool *has_filters) {
    AUTO_PROTOBUF struct protobuf old = {0}, core = {0}, task = {0}, thread = {0};
    struct short_text name = short_text("core-%u.img", (unsigned)id);
    TRY(image_load(fitting->folder, name.text, &old));
    struct span entry = first_entry(&old);
    struct field old_task = protobuf_find(entry, CORE_TASK),
                 old_thread = protobuf_find(entry, CORE_THREAD);
    if (!old_thread.id)
        return 1;
    struct span rseq = protobuf_find(old_thread.bytes, THREAD_RSEQ).bytes;
    struct withheld withheld = {.rseq = {protobuf_find(rseq, RSEQ_ADDRESS).number,
                                         protobuf_find(rseq, RSEQ_SIZE).number,
                                         protobuf_find(rseq, RSEQ_SIGNATURE).number}};
    uint64_t replaces = fitting->whose != NULL;
    copy_without(entry, 1U << CORE_TASK | 1U << CORE_THREAD, &core);
    if (old_task.id) {
        copy_without(old_task.bytes, replaces << TASK_LOGIN_UID | 1U << TASK_ACTIONS, &task);
        withhold_handlers(old_task.bytes, &task, &withheld);
        protobuf_put_message(&core, CORE_TASK, &task);
        add_user(&fitting->users, id, protobuf_find(old_thread.bytes, THREAD_CREDENTIALS).bytes);
        TRY(make_undumpable(fitting->folder, id, &withheld));
    }
    copy_without(old_thread.bytes, replaces << THREAD_CREDENTIALS | 1U << THREAD_RSEQ, &thread);
    if (replaces)
        TRY(give_callers_rights(fitting, old_thread.bytes, &thread, has_filters));
    protobuf_put_message(&core, CORE_THREAD, &thread);
    TRY(add_file(fitting->folder, short_text(WITHHELD_FILE, (unsigned)id).text, &withheld,
                 sizeof withheld));
    return save_entry(fitting->folder, name.text, &old, &core);
}

static int fit_process(struct fitting *fitting, struct span process) {
    uint64_t pid = protobuf_find(process, PSTREE_PID).number;
    bool all_have_filters = false;
    int is_zombie = fit_thread(fitting, pid, &all_have_filters);
    if (is_zombie)
        return MIN(is_zombie, 0);
    for (struct field field; protobuf_next(&process, &field);)
        if (field.id == PSTREE_THREADS && field.number != pid)
            TRY(fit_thread(fitting, field.number, &(bool){all_have_filters}));
    return 0;
}

static int save_users(const struct fitting *fitting, struct root_steps steps,
                      const json_t *roots_sockets) {
    AUTO_PROTOBUF struct protobuf file = {0};
    struct users start = {steps, fitting->users.size / sizeof(struct credentials)};
    protobuf_append(&file, &start, sizeof start);
    protobuf_append(&file, fitting->users.data, fitting->users.size);
    for (size_t i = 0; i < json_array_size(roots_sockets); i++) {
        const json_t *path = json_array_get(roots_sockets, i);
        protobuf_append(&file, json_string_value(path), json_string_length(path) + 1);
    }
    protobuf_append(&file, "", 1);
    return add_file(fitting->folder, USERS_FILE, file.data, file.size);
}

int image_fit_to_user(int folder, const struct caller *whose, struct root_steps steps,
                      const json_t *roots_sockets) {
    AUTO_PROTOBUF struct protobuf tree = {0}, seccomp = {0};
    CLEANUP(fitting_free) struct fitting fitting = {.folder = folder, .whose = whose};
    TRY(image_load(folder, "seccomp.img", &seccomp));
    struct span entry = first_entry(&seccomp);
    protobuf_append(&fitting.filters, entry.data, entry.size);
    while (protobuf_next(&entry, &(struct field){0}))
        fitting.filter_count++;
    TRY(image_load(folder, "pstree.img", &tree));
    for (struct span rest = image_entries(&tree); protobuf_next_entry(&rest, &entry);)
        TRY(fit_process(&fitting, entry));
    if (!whose)
        TRY(save_users(&fitting, steps, roots_sockets));
    return save_entry(folder, "seccomp.img", &seccomp, &fitting.filters);
}

/* In the words of /proc/PID/status, a line each. */
static void print_credentials(struct span creds, FILE *text) {
    static const char *const sets[] = {[CREDS_INHERITABLE] = "Inh",
                                       [CREDS_PERMITTED] = "Prm",
                                       [CREDS_EFFECTIVE] = "Eff",
                                       [CREDS_BOUNDING] = "Bnd",
                                       [CREDS_AMBIENT] = "Amb"};
    uint64_t values[CREDS_AMBIENT + 1] = {0}, counts[CREDS_AMBIENT + 1] = {0};
    (void)fputs("Groups:\t", text);
    for (struct field field; protobuf_next(&creds, &field);)
        if (field.id == CREDS_GROUPS)
            (void)fprintf(text, "%s%u", counts[field.id]++ ? " " : "", (unsigned)field.number);
        else if (field.id < COUNT_OF(values)) /* a set comes in two halves */
            values[field.id] |= field.number << (counts[field.id]++ ? 32 : 0);
    (void)fprintf(text, " \nNoNewPrivs:\t%u", (unsigned)values[CREDS_NO_NEW_PRIVS]);
    for (unsigned first = 1; first <= 2; first++) {
        (void)fputs(first == 1 ? "\nUid:" : "\nGid:", text);
        for (unsigned id = first; id <= CREDS_LAST_ID; id += 2)
            (void)fprintf(text, "\t%u", (unsigned)values[id]);
    }
    for (size_t id = 0; id < COUNT_OF(sets); id++)
        if (sets[id])
            (void)fprintf(text, "\nCap%s:\t%016" PRIx64, sets[id], values[id]);
}

static int check_thread(int folder, pid_t id) {
    struct process thread;
    AUTO_PROTOBUF struct protobuf core = {0};
    TRY(process_read(id, &thread));
    TRY(image_load(folder, short_text("core-%d.img", thread.inner_pid).text, &core));
    struct field stored = protobuf_find(first_entry(&core), CORE_THREAD);
    if (!stored.id) /* a zombie */
        return 0;
    AUTO_FREE char *lines = NULL;
    size_t size;
    FILE *text = must(open_memstream(&lines, &size));
    print_credentials(protobuf_find(stored.bytes, THREAD_CREDENTIALS).bytes, text);
    if (fclose(text) != 0)
        return fail_memory();
    AUTO_FREE char *status = read_text_file(process_path(id, "status").text);
    for (char *rest = lines, *line; (line = strsep(&rest, "\n"));) {
        AUTO_FREE char *whole = text_format("\n%s\n", line);
        if (!strstr(status, whole))
            return fail(OUTCOME_REFUSED, "thread %d has told CRIU of a %.*s that it does not have",
                        id, (int)strcspn(line, ":"), line);
    }
    return 0;
}

int image_check_credentials(int folder, pid_t pid) {
    AUTO_LISTING struct listing threads = listing_read(AT_FDCWD, process_path(pid, "task").text);
    if (threads.count <= 0)
        return fail(OUTCOME_FAILED, "cannot list the threads of process %d", pid);
    for (int i = 0; i < threads.count; i++)
        TRY(check_thread(folder, (pid_t)strtol(threads.entries[i]->d_name, NULL, 10)));
    return 0;
}
