#include "tools/snapctl/criu/image_store.h"

#include <errno.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/folder_listing.h"
#include "tools/snapctl/base/output.h"
#include "tools/snapctl/criu/fork_detectors.h"
#include "tools/snapctl/criu/pages.h"
#include "tools/snapctl/criu/shared_pages.h"
#include "tools/snapctl/snapshot/metadata.h"

#define MAP_PREFIX "pagemap-"

static bool matches(const char *name, const char *pattern) {
    return fnmatch(pattern, name, 0) == 0;
}

static struct short_text pages_name(const struct page_map *map) {
    return short_text("pages-%u.img", (unsigned)map->file_number);
}

struct saving {
    int folder;
    struct store_writer *writer;
    json_t *files, *memories;
    struct pages *pages; /* for each of the memories */
    size_t pages_count;
};

static void saving_free(struct saving *saving) {
    for (size_t i = 0; i < saving->pages_count; i++)
        pages_free(&saving->pages[i]);
    free(saving->pages);
    json_decref(saving->files);
    json_decref(saving->memories);
}

static int fail_to_read(const char *name, int error) {
    return fail_errno(error, "cannot read %s of CRIU's image", name);
}

static int open_file(int folder, const char *name, int *ret_fd, uint64_t *ret_size) {
    struct stat status;
    *ret_fd = openat(folder, name, O_RDWR | O_CLOEXEC);
    if (*ret_fd < 0 || fstat(*ret_fd, &status) < 0)
        return fail_to_read(name, errno);
    *ret_size = (uint64_t)status.st_size;
    return 0;
}

static int read_file(int folder, const char *name, void **ret_bytes, size_t *ret_size) {
    AUTO_CLOSE int fd = -1;
    uint64_t size = 0;
    TRY(open_file(folder, name, &fd, &size));
    *ret_size = size;
    *ret_bytes = allocate(size, 1);
    int error = pread_all(fd, *ret_bytes, size, 0);
    return error ? fail_to_read(name, error) : 0;
}

static int save_file(struct saving *saving, const char *name) {
    AUTO_CLOSE int fd = -1;
    uint64_t size;
    struct blob content;
    TRY(open_file(saving->folder, name, &fd, &size));
    TRY(store_writer_add_file(saving->writer, fd, 0, size, &content));
    json_t *item = json_pack("{soso}", "name", path_json(name), "content", blob_json(&content));
    json_add(saving->files, item);
    if (caller) {
        AUTO_FREE void *bytes = NULL;
        TRY(read_file(saving->folder, name, &bytes, &size));
        json_put(item, "seal", seal_json(bytes, size));
    }
    return 0;
}

static int clear_fork_detectors(int folder, uint64_t pid, const struct page_map *map, int fd) {
    AUTO_FREE void *mappings = NULL;
    size_t size;
    TRY(read_file(folder, short_text("mm-%u.img", (unsigned)pid).text, &mappings, &size));
    return fork_detectors_clear((struct span){mappings, size}, map, fd);
}

static int save_memory(struct saving *saving, const char *name) {
    struct pages *pages = &saving->pages[saving->pages_count++];
    TRY(read_file(saving->folder, name, &pages->map.bytes, &pages->map.size));
    TRY(page_map_parse(&pages->map));
    AUTO_CLOSE int fd = -1;
    uint64_t size;
    TRY(open_file(saving->folder, pages_name(&pages->map).text, &fd, &size));
    if (size != pages->map.file_size)
        return fail(OUTCOME_FAILED, "%s of CRIU's image does not match %s",
                    pages_name(&pages->map).text, name);

    uint64_t pid = strtoull(name + strlen(MAP_PREFIX), NULL, 10); /* 0 for "shmem-" */
    if (pid)
        TRY(clear_fork_detectors(saving->folder, pid, &pages->map, fd));
    struct blob windows;
    TRY(pages_save(pages, fd, saving->writer, &windows));
    json_add(saving->memories,
             json_pack("{sosososo}", "name", path_json(name), "pid", json_count(pid), "bytes",
                       json_count(size), "windows", blob_json(&windows)));
    return 0;
}

static int save_maps(struct saving *saving) {
    TRY(pages_keep_shared(saving->pages, saving->pages_count));
    for (size_t i = 0; i < saving->pages_count; i++) {
        const struct page_map *map = &saving->pages[i].map;
        struct blob blob;
        TRY(store_writer_add_bytes(saving->writer, map->bytes, map->size, &blob));
        json_put(json_array_get(saving->memories, i), "map", blob_json(&blob));
        if (caller)
            json_put(json_array_get(saving->memories, i), "seal", seal_json(map->bytes, map->size));
    }
    return 0;
}

int criu_image_save(int folder, const json_t *mappings, struct store_writer *writer,
                    json_t *metadata) {
    CLEANUP(saving_free)
    struct saving saving = {folder, writer, .files = json_array(), .memories = json_array()};
    AUTO_LISTING struct listing image = listing_read(folder, ".");
    if (image.count < 0)
        return fail_errno(-image.count, "cannot list CRIU's image");
    saving.pages = allocate((size_t)image.count, sizeof *saving.pages);
    for (int i = 0; i < image.count; i++) {
        const char *name = image.entries[i]->d_name;
        if (!matches(name, "*.img") || matches(name, "pages-*")) /* saved with its pagemap */
            continue;
        TRY(matches(name, MAP_PREFIX "*") ? save_memory(&saving, name) : save_file(&saving, name));
    }
    TRY(save_maps(&saving));
    for (size_t i = 0; i < saving.pages_count; i++)
        shared_pages_link(json_array_get(saving.memories, i), mappings);
    json_put(metadata, "image",
             json_pack("{sOsO}", "files", saving.files, "memories", saving.memories));
    return 0;
}

static uint64_t space_for(const json_t *object, const char *key) {
    return round_up(json_number(object, key), PAGE_BYTES);
}

uint64_t criu_image_bytes(const json_t *section) {
    uint64_t bytes = 0;
    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(section, "files"), i, item) bytes +=
        space_for(json_object_get(item, "content"), "size");
    json_array_foreach(json_object_get(section, "memories"), i, item) bytes +=
        space_for(json_object_get(item, "map"), "size") + space_for(item, "bytes");
    return bytes;
}

static int check_write(int error) {
    return error ? fail_errno(error, "cannot unpack CRIU's image") : 0;
}

static int create_file(int folder, const char *name, int *ret_fd) {
    if (!name || strchr(name, '/'))
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata misnames a file of the image");
    *ret_fd = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return check_write(*ret_fd < 0 ? errno : 0);
}

static int unpack_file(struct snapshot *snapshot, const json_t *item, int folder) {
    struct blob blob;
    TRY(blob_from_json(json_object_get(item, "content"), &blob));
    AUTO_FREE char *name = path_from_json(json_object_get(item, "name"));
    AUTO_CLOSE int fd = -1;
    TRY(create_file(folder, name, &fd));
    const char *seal = json_string_value(json_object_get(item, "seal"));
    if (!seal)
        return blob_write_out(snapshot, &blob, fd);
    AUTO_FREE void *bytes = NULL;
    TRY(snapshot_load(snapshot, &blob, &bytes));
    TRY(seal_check(seal, bytes, blob.size));
    return check_write(pwrite_all(fd, bytes, blob.size, 0));
}

static int write_pages(void *fd, const struct page_run *part, const void *bytes) {
    return check_write(pwrite_all(*(int *)fd, bytes, part->size, part->offset));
}

static int unpack_memory(struct snapshot *snapshot, const json_t *memory, int folder, bool lazy) {
    AUTO_PAGES struct pages pages = {0};
    AUTO_CLOSE int map = -1, fd = -1;
    AUTO_FREE char *name = path_from_json(json_object_get(memory, "name"));
    bool is_empty = lazy && shared_pages_are_linked(memory);
    TRY(pages_load(snapshot, memory, &pages));
    if (lazy)
        page_map_omit_lazy(&pages.map);
    TRY(create_file(folder, name, &map));
    TRY(check_write(
        pwrite_all(map, pages.map.bytes, is_empty ? pages.map.head_size : pages.map.size, 0)));
    TRY(create_file(folder, pages_name(&pages.map).text, &fd));
    if (is_empty)
        return 0;
    TRY(check_write(ftruncate(fd, (off_t)pages.map.file_size) < 0 ? errno : 0));
    return pages_copy_out(snapshot, &pages,
                          &(struct page_sink){lazy ? PAGES_EAGER : PAGES_ALL, write_pages, &fd});
}

struct unpacking {
    struct snapshot *snapshot;
    const json_t *memories;
    int folder;
    bool lazy;
};

static int unpack_nth_memory(void *context, size_t index) {
    const struct unpacking *job = context;
    return unpack_memory(job->snapshot, json_array_get(job->memories, index), job->folder,
                         job->lazy);
}

/* Writers of one file take turns, so a tree of many processes goes faster a file to a thread. */
int criu_image_unpack(struct snapshot *snapshot, const json_t *section, int folder, bool lazy) {
    const json_t *files = json_object_get(section, "files");
    for (size_t i = 0; i < json_array_size(files); i++)
        TRY(unpack_file(snapshot, json_array_get(files, i), folder));
    struct unpacking job = {snapshot, json_object_get(section, "memories"), folder, lazy};
    size_t count = json_array_size(job.memories);
    return run_each(count, worker_count(count), unpack_nth_memory, &job);
}
