#include "tools/snapctl/process/file_record.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

bool file_has_content(const struct file *file) {
    return file->travels && S_ISREG(file->mode);
}

#define FLAG(name)                                                                                 \
    { #name, offsetof(struct file, name) }

/* Each is stored only if it is set. */
static const struct {
    const char *key;
    size_t offset;
} flags[] = {FLAG(held),  FLAG(travels), FLAG(deleted),   FLAG(writable), FLAG(shared),
             FLAG(grows), FLAG(watched), FLAG(temporary), FLAG(spare),    FLAG(fixed)};

static const char *unless_empty(const char *text) {
    return *text ? text : NULL;
}

json_t *file_to_json(const struct file *file) {
    json_t *json = must(json_pack(
        "{so sI si sI sI sI so* so* ss* ss* ss* so* so*}", "path", path_json(file->path), "size",
        file->size, "mode", file->mode, "modified_ns", file->modified_ns, "device", file->device,
        "inode", file->inode, "journal", file->journal ? json_integer(file->journal) : NULL,
        "commits", file->journal ? json_count(file->commits) : NULL, "identity",
        unless_empty(file->identity.text), "key", unless_empty(file->key.text), "digest",
        unless_empty(file->digest), "link", file->link ? path_json(file->link) : NULL, "content",
        file_has_content(file) ? blob_json(&file->content) : NULL));
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (*(const int *)((const char *)file + flags[i].offset))
            json_put(json, flags[i].key, json_true());
    (void)json_object_update(json, file->owner);
    return json;
}

static int file_from_json(json_t *json, struct file *file) {
    json_t *path, *link = NULL, *content = NULL;
    const char *identity = "", *key = "", *digest = "";
    TRY(metadata_unpack(json, "a file", "{so sI si sI s?I s?I s?i s?I s?s s?s s?s s?o s?o}", "path",
                        &path, "size", &file->size, "mode", &file->mode, "modified_ns",
                        &file->modified_ns, "device", &file->device, "inode", &file->inode,
                        "journal", &file->journal, "commits", &file->commits, "identity", &identity,
                        "key", &key, "digest", &digest, "link", &link, "content", &content));
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        TRY(metadata_unpack(json, "a file", "{s?b}", flags[i].key,
                            (int *)((char *)file + flags[i].offset)));
    file->owner = json_incref(json);
    file->link = path_from_json(link);
    COPY_TEXT(file->identity.text, identity);
    COPY_TEXT(file->key.text, key);
    COPY_TEXT(file->digest, digest);
    if (!(file->path = path_from_json(path)) || *file->path != '/')
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata misnames a file");
    return file_has_content(file) ? blob_from_json(content, &file->content) : 0;
}

int files_read(const json_t *metadata, struct files *files) {
    const json_t *section = json_object_get(metadata, "files");
    files->items = allocate(json_array_size(section), sizeof *files->items);
    for (size_t i = 0; i < json_array_size(section); i++)
        TRY(file_from_json(json_array_get(section, i), &files->items[files->count++]));
    return locks_read(metadata, &files->locks);
}

void files_free(struct files *files) {
    for (struct file *file = files->items; file < files_end(files); file++) {
        free(file->path);
        free(file->link);
        free(file->source);
        json_decref(file->owner);
    }
    free(files->items);
    locks_free(&files->locks);
}

int file_fill(struct snapshot *snapshot, const struct file *file, int fd) {
    TRY(blob_write_out(snapshot, &file->content, fd));
    uint64_t time_ns = file->modified_ns;
    struct timespec time = {(time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S)};
    (void)futimens(fd, (struct timespec[]){time, time});
    return 0;
}
