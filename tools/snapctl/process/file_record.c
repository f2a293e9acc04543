#include "tools/snapctl/process/file_record.h"

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/metadata.h"

bool file_has_content(const struct file *file) {
    return file->travels && S_ISREG(file->mode);
}

static json_t *flag_json(bool flag) {
    return flag ? json_true() : NULL;
}

static const char *unless_empty(const char *text) {
    return *text ? text : NULL;
}

json_t *file_to_json(const struct file *file) {
    json_t *json = must(json_pack(
        "{so sI si sI sI so* so* so* so* so* so* so* so* so* ss* ss* ss* so* so*}", "path",
        path_json(file->path), "size", file->size, "mode", file->mode, "modified_ns",
        file->modified_ns, "inode", file->inode, "held", flag_json(file->held), "travels",
        flag_json(file->travels), "deleted", flag_json(file->deleted), "writable",
        flag_json(file->writable), "shared", flag_json(file->shared), "grows",
        flag_json(file->grows), "watched", flag_json(file->watched), "temporary",
        flag_json(file->temporary), "journal", file->journal ? json_integer(file->journal) : NULL,
        "identity", unless_empty(file->identity.text), "key", unless_empty(file->key.text),
        "digest", unless_empty(file->digest), "link", file->link ? path_json(file->link) : NULL,
        "content", file_has_content(file) ? blob_json(&file->content) : NULL));
    (void)json_object_update(json, file->owner);
    return json;
}

static int file_from_json(json_t *json, struct file *file) {
    json_t *path, *link = NULL, *content = NULL;
    const char *identity = "", *key = "", *digest = "";
    TRY(metadata_unpack(
        json, "a file", "{so sI si sI s?I s?b s?b s?b s?b s?b s?b s?b s?b s?i s?s s?s s?s s?o s?o}",
        "path", &path, "size", &file->size, "mode", &file->mode, "modified_ns", &file->modified_ns,
        "inode", &file->inode, "held", &file->held, "travels", &file->travels, "deleted",
        &file->deleted, "writable", &file->writable, "shared", &file->shared, "grows", &file->grows,
        "watched", &file->watched, "temporary", &file->temporary, "journal", &file->journal,
        "identity", &identity, "key", &key, "digest", &digest, "link", &link, "content", &content));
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
