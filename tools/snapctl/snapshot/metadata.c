#include "tools/snapctl/snapshot/metadata.h"

#include <errno.h>
#include <sha2.h>
#include <unistd.h>

#include "common/store/manifest.h"
#include "common/store/names.h"
#include "tools/snapctl/base/caller.h"
#include "tools/snapctl/base/output.h"

#define METADATA_VERSION 1
#define METADATA_SIZE_MAX (256 * MIB)
#define PIECE_SIZE (4 * MIB)
#define HEX_DIGITS "0123456789abcdef"

json_t *hex_json(const void *bytes, size_t size) {
    AUTO_FREE char *text = allocate(2 * size + 1, 1);
    for (size_t i = 0; i < 2 * size; i++)
        text[i] = HEX_DIGITS[((const uint8_t *)bytes)[i / 2] >> (i % 2 ? 0 : 4) & 15];
    return must(json_string(text));
}

bool hex_from_json(const json_t *json, void *ret_bytes, size_t size) {
    const char *text = json_string_value(json);
    if (!text || json_string_length(json) != 2 * size || strspn(text, HEX_DIGITS) != 2 * size)
        return false;
    for (size_t i = 0; i < size; i++)
        ((uint8_t *)ret_bytes)[i] = strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return true;
}

json_t *blob_json(const struct blob *blob) {
    return must(json_pack("{soso}", "blob", hex_json(&blob->root, sizeof blob->root), "size",
                          json_count(blob->size)));
}

int blob_from_json(const json_t *json, struct blob *ret_blob) {
    const json_t *size = json_object_get(json, "size");
    struct blob blob = {.size = (uint64_t)json_integer_value(size)};
    if (!json_is_integer(size) || json_integer_value(size) < 0 ||
        !hex_from_json(json_object_get(json, "blob"), &blob.root, sizeof blob.root))
        return fail(OUTCOME_DAMAGED, "the snapshot's metadata has a malformed blob");
    *ret_blob = blob;
    return 0;
}

int blobs_each(json_t *json, int (*visit)(void *context, const struct blob *blob), void *context) {
    struct blob blob;
    if (json_object_get(json, "blob")) {
        TRY(blob_from_json(json, &blob));
        return visit(context, &blob);
    }
    for (size_t i = 0; i < json_array_size(json); i++)
        TRY(blobs_each(json_array_get(json, i), visit, context));
    for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at))
        TRY(blobs_each(json_object_iter_value(at), visit, context));
    return 0;
}

json_t *path_json(const char *path) {
    json_t *text = json_string(path);
    return text ? text : must(json_pack("{so}", "hex", hex_json(path, strlen(path))));
}

char *path_from_json(const json_t *json) {
    if (json_is_string(json))
        return must(strdup(json_string_value(json)));
    const json_t *hex = json_object_get(json, "hex");
    size_t length = json_string_length(hex) / 2;
    AUTO_FREE char *path = allocate(length + 1, 1);
    return hex_from_json(hex, path, length) && strlen(path) == length ? TAKE(path) : NULL;
}

int metadata_unpack(const json_t *json, const char *what, const char *format, ...) {
    json_error_t error;
    va_list arguments;
    va_start(arguments, format);
    int result = json_vunpack_ex((json_t *)json, &error, 0, format, arguments);
    va_end(arguments);
    return result < 0 ? fail(OUTCOME_DAMAGED, "the snapshot's record of %s is malformed: %s", what,
                             error.text)
                      : 0;
}

json_t *seal_json(const void *bytes, size_t size) {
    return must(json_string(SHA256Data(bytes, size, (char[SEAL_SIZE]){0})));
}

int seal_check(const char *seal, const void *bytes, size_t size) {
    if (!seal || !*seal || strcmp(seal, SHA256Data(bytes, size, (char[SEAL_SIZE]){0})) == 0)
        return 0;
    return fail(OUTCOME_DAMAGED, "the snapshot is not as the agent sealed it");
}

int metadata_save(struct store_writer *writer, json_t *metadata, struct blob *ret_blob) {
    json_put(metadata, "version", json_integer(METADATA_VERSION));
    AUTO_FREE char *text = must(json_dumps(metadata, JSON_COMPACT));
    if (strlen(text) > METADATA_SIZE_MAX)
        return fail(OUTCOME_REFUSED, "the description of the dump is over the limit of %s",
                    size_text(METADATA_SIZE_MAX).text);
    if (caller)
        store_writer_seal(writer, SHA256Data((uint8_t *)text, strlen(text), (char[SEAL_SIZE]){0}));
    return store_writer_add_bytes(writer, text, strlen(text), ret_blob);
}

int metadata_load(struct snapshot *snapshot, json_t **ret_metadata) {
    const struct snapshot_info *info = snapshot_info(snapshot);
    if (info->kind != SNAPSHOT_PROCESS)
        return fail(OUTCOME_REFUSED, "snapshot %s holds only GPU state, and no process", info->id);
    if (info->metadata.size > METADATA_SIZE_MAX)
        return fail(OUTCOME_DAMAGED, "snapshot %s is damaged: its metadata is over the limit of %s",
                    info->id, size_text(METADATA_SIZE_MAX).text);
    AUTO_FREE void *text = NULL;
    TRY(snapshot_load(snapshot, &info->metadata, &text));
    TRY(seal_check(snapshot_manifest(snapshot)->seal, text, info->metadata.size));
    AUTO_JSON json_t *metadata = json_loadb(text, info->metadata.size, 0, NULL);
    json_int_t version = json_integer_value(json_object_get(metadata, "version"));
    if (version < 1)
        return fail(OUTCOME_DAMAGED, "snapshot %s is damaged: its metadata is malformed", info->id);
    if (version > METADATA_VERSION)
        return fail(OUTCOME_REFUSED, "snapshot %s is from a newer gpusnap (metadata version %lld)",
                    info->id, version);
    *ret_metadata = TAKE(metadata);
    return 0;
}

int metadata_find_newest(struct store *store, const char *tag, struct snapshot_info *ret_info) {
    AUTO_FREE struct snapshot_info *infos = NULL;
    size_t count;
    struct name name;
    TRY(name_read(store, tag ?: "", &name));
    TRY(store_list(store, NULL, NULL, &infos, &count));
    while (count--) {
        if (infos[count].kind == SNAPSHOT_PROCESS && (!tag || name_covers(&name, &infos[count]))) {
            *ret_info = infos[count];
            return 0;
        }
    }
    return fail(OUTCOME_MISSING, "there is no such dump");
}

int metadata_find_named(const char *store_path, const char *name, struct snapshot_info *ret_info) {
    CLEANUP(store_close_pointed) struct store *store = NULL;
    TRY(store_open(store_path, STORE_READ, &store));
    int result = metadata_find_newest(store, strcmp(name, "latest") ? name : NULL, ret_info);
    if (result == -OUTCOME_MISSING)
        return fail(OUTCOME_MISSING, "there is no dump of '%s' in %s", name, store_path);
    return result;
}

int blob_write_out(struct snapshot *snapshot, const struct blob *blob, int fd) {
    AUTO_FREE char *buffer = allocate(MIN(blob->size, PIECE_SIZE), 1);
    int error = ftruncate(fd, (off_t)blob->size) < 0 ? errno : 0;
    for (uint64_t done = 0; done < blob->size && !error; done += PIECE_SIZE) {
        size_t size = MIN(blob->size - done, PIECE_SIZE);
        TRY(snapshot_read(snapshot, blob, done, buffer, size));
        if (*buffer || memcmp(buffer, buffer + 1, size - 1) != 0) /* a sparse file stays so */
            error = pwrite_all(fd, buffer, size, done);
    }
    return error ? fail_errno(error, "cannot write out a file of the snapshot") : 0;
}
