#include "tools/snapctl/criu/image_credentials.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/confinement.h"
#include "tools/snapctl/criu/image_edit.h"

/* The numbers of CRIU's core.proto, creds.proto, mm.proto, pstree.proto, rseq.proto and
 * seccomp.proto. */
enum {
    CORE_TASK = 3,
    CORE_THREAD = 5,
    TASK_LOGIN_UID = 13,
    THREAD_CREDENTIALS = 10,
    THREAD_SECCOMP_MODE,
    THREAD_SECCOMP_FILTER,
    THREAD_RSEQ = 15,
};
enum {
    RSEQ_ADDRESS = 1,
    RSEQ_SIZE,
    RSEQ_SIGNATURE,
};
enum {
    CREDS_LAST_ID = 8, /* users are odd, and groups even */
    CREDS_INHERITABLE,
    CREDS_PERMITTED,
    CREDS_EFFECTIVE,
    CREDS_BOUNDING,
    CREDS_SECURE_BITS,
    CREDS_GROUPS,
    CREDS_LABEL,
    CREDS_NO_NEW_PRIVS = 18,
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

struct fitting {
    int folder;
    const struct caller *whose;
    struct protobuf filters; /* the image's table of them, and what has been added */
    uint64_t filter_count;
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

/* For CRIU's plugin: see plugin/finish_copy.c. */
static int set_rseq_aside(int folder, uint64_t id, struct span entry) {
    struct rseq_area area = {protobuf_find(entry, RSEQ_ADDRESS).number,
                             protobuf_find(entry, RSEQ_SIZE).number,
                             protobuf_find(entry, RSEQ_SIGNATURE).number};
    AUTO_CLOSE int fd = openat(folder, short_text(RSEQ_FILE, (unsigned)id).text,
                               O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int error = fd < 0 ? errno : pwrite_all(fd, &area, sizeof area, 0);
    return error ? fail_errno(error, "cannot add to CRIU's image") : 0;
}

/* Returns 1 for a zombie, which runs none of the program's code. */
static int fit_thread(struct fitting *fitting, uint64_t id, bool *has_filters) {
    AUTO_PROTOBUF struct protobuf old = {0}, core = {0}, task = {0}, thread = {0};
    struct short_text name = short_text("core-%u.img", (unsigned)id);
    TRY(image_load(fitting->folder, name.text, &old));
    struct span entry = first_entry(&old);
    struct field old_thread = protobuf_find(entry, CORE_THREAD);
    if (!old_thread.id)
        return 1;
    struct span label =
        protobuf_find(protobuf_find(old_thread.bytes, THREAD_CREDENTIALS).bytes, CREDS_LABEL).bytes;
    TRY(check_label(fitting->whose, label));

    copy_without(entry, 1U << CORE_TASK | 1U << CORE_THREAD, &core);
    copy_without(protobuf_find(entry, CORE_TASK).bytes, 1U << TASK_LOGIN_UID, &task);
    if (task.size)
        protobuf_put_message(&core, CORE_TASK, &task);
    TRY(set_rseq_aside(fitting->folder, id, protobuf_find(old_thread.bytes, THREAD_RSEQ).bytes));
    copy_without(old_thread.bytes, 1U << THREAD_CREDENTIALS | 1U << THREAD_RSEQ, &thread);
    put_credentials(&fitting->whose->credentials, label, &thread);
    if (!*has_filters)
        add_filters(fitting, old_thread.bytes, &thread, has_filters);
    protobuf_put_message(&core, CORE_THREAD, &thread);
    return save_entry(fitting->folder, name.text, &old, &core);
}

/* Until CRIU's plugin undoes it: see plugin/finish_copy.c. */
static int make_undumpable(int folder, uint64_t pid) {
    AUTO_PROTOBUF struct protobuf old = {0}, memory = {0};
    struct short_text name = short_text("mm-%u.img", (unsigned)pid);
    TRY(image_load(folder, name.text, &old));
    struct span entry = first_entry(&old);
    protobuf_append(&memory, entry.data, entry.size);
    protobuf_put_number(&memory, MM_DUMPABLE, 0);
    return save_entry(folder, name.text, &old, &memory);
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
    return make_undumpable(fitting->folder, pid);
}

int image_give_credentials(int folder, const struct caller *whose) {
    AUTO_PROTOBUF struct protobuf tree = {0}, seccomp = {0};
    CLEANUP(fitting_free) struct fitting fitting = {folder, whose, {0}, 0};
    TRY(image_load(folder, "seccomp.img", &seccomp));
    struct span entry = first_entry(&seccomp);
    protobuf_append(&fitting.filters, entry.data, entry.size);
    while (protobuf_next(&entry, &(struct field){0}))
        fitting.filter_count++;
    TRY(image_load(folder, "pstree.img", &tree));
    for (struct span rest = image_entries(&tree); protobuf_next_entry(&rest, &entry);)
        TRY(fit_process(&fitting, entry));
    return save_entry(folder, "seccomp.img", &seccomp, &fitting.filters);
}
