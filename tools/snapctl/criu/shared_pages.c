#include "tools/snapctl/criu/shared_pages.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/base/procfs.h"
#include "tools/snapctl/criu/pages.h"

#define MAPPING_KEY "mapping"

void shared_pages_note(json_t *mappings, uint64_t inode, pid_t pid, uint64_t address) {
    AUTO_FREE char *name = text_format("pagemap-shmem-%" PRIu64 ".img", inode);
    json_put(mappings, name, json_pack("{si so}", "pid", pid, "address", json_count(address)));
}

void shared_pages_link(json_t *memory, const json_t *mappings) {
    json_t *mapping = json_object_get(mappings, json_string_value(json_object_get(memory, "name")));
    if (mapping)
        json_put(memory, MAPPING_KEY, json_incref(mapping));
}

bool shared_pages_are_linked(const json_t *memory) {
    return json_object_get(memory, MAPPING_KEY) != NULL;
}

struct filling {
    struct snapshot *snapshot;
    const json_t *memories;
    pid_t host_pid;
    const struct listing *mappings;
};

/* Neighbours may have merged, so its bounds need not be those of the original's. */
static int open_mapping(const struct filling *job, uint64_t address) {
    for (int i = 0; i < job->mappings->count; i++) {
        const char *name = job->mappings->entries[i]->d_name;
        char *rest;
        if (address < strtoull(name, &rest, 16) || address >= strtoull(rest + 1, NULL, 16))
            continue;
        /* A process that shared the program's memory could have mapped anything there. The link's
         * mode tells whether the copy has the file for writing. */
        struct process_path link = process_path(job->host_pid, "map_files/%s", name);
        struct stat own;
        errno = EACCES;
        return lstat(link.text, &own) == 0 && own.st_mode & S_IWUSR
                   ? open(link.text, O_RDWR | O_CLOEXEC)
                   : -1;
    }
    errno = ENOENT;
    return -1;
}

struct memory_file {
    int fd;
    uint64_t size; /* a memfd's may end within a page */
};

static int fail_to_fill(int error) {
    return fail_errno(error, "cannot write the copy's shared memory");
}

static int write_pages(void *context, const struct page_run *part, const void *bytes) {
    const struct memory_file *file = context;
    uint64_t left = file->size - MIN(file->size, part->address);
    int error = pwrite_all(file->fd, bytes, MIN(part->size, left), part->address);
    return error ? fail_to_fill(error) : 0;
}

static int fill_one(void *context, size_t index) {
    const struct filling *job = context;
    const json_t *memory = json_array_get(job->memories, index);
    AUTO_CLOSE int fd =
        open_mapping(job, json_number(json_object_get(memory, MAPPING_KEY), "address"));
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return fail_to_fill(errno);
    if (status.st_nlink) /* a damaged address must not lead to a real file */
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata misplaces shared memory");
    AUTO_PAGES struct pages pages = {0};
    TRY(pages_load(job->snapshot, memory, &pages));
    struct memory_file file = {fd, (uint64_t)status.st_size};
    return pages_copy_out(job->snapshot, &pages,
                          &(struct page_sink){PAGES_ALL, write_pages, &file});
}

int shared_pages_fill(struct snapshot *snapshot, const json_t *memories, pid_t pid,
                      pid_t host_pid) {
    AUTO_JSON json_t *own = json_array();
    for (size_t i = 0; i < json_array_size(memories); i++) {
        json_t *memory = json_array_get(memories, i);
        if (json_number(json_object_get(memory, MAPPING_KEY), "pid") == (uint64_t)pid)
            json_add(own, json_incref(memory));
    }
    if (!json_array_size(own))
        return 0;
    AUTO_LISTING struct listing mappings =
        listing_read(AT_FDCWD, process_path(host_pid, "map_files").text);
    return run_each(json_array_size(own), worker_count(json_array_size(own)), fill_one,
                    &(struct filling){snapshot, own, host_pid, &mappings});
}
