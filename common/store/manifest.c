#include "common/store/manifest.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "common/base/failure.h"
#include "common/base/host_limits.h"
#include "common/store/tag.h"

#define MANIFEST_MAGIC "GSNPSNAP"
#define MANIFEST_VERSION 1
#define MANIFEST_SIZE_MAX (64 * MIB)

#define LOCK_WAIT_NS (5 * NS_PER_S) /* an exclusive lock is held for one unlink or rename */
#define LOCK_ATTEMPTS 8
#define STRAY_AGE_NS (3600 * NS_PER_S)

#define FIELD_ESSENTIAL 1 /* a reader that does not know the tag must refuse the snapshot */
#define TAG_PACKS 1
#define TAG_SEAL 28

struct file_header {
    char magic[8];
    uint32_t version, reserved;
};

struct field_header {
    uint16_t tag, flags;
    uint32_t size;
};

_Static_assert(sizeof(struct file_header) == 16 && sizeof(struct field_header) == 8 &&
                   sizeof(enum snapshot_kind) == 4 && sizeof(struct blob) == 24 &&
                   sizeof(struct lineage) == 280,
               "these are stored as they lie in memory");

enum field_type {
    FIELD_FIXED,
    FIELD_FLAG,
    FIELD_TEXT,
};

#define FIELD(tag, type, member)                                                                   \
    { tag, type, offsetof(struct manifest, member), sizeof(((struct manifest *)NULL)->member) }

/* The tags are part of the format. */
static const struct field {
    uint16_t tag;
    enum field_type type;
    size_t offset, size;
} fields[] = {
    FIELD(2, FIELD_TEXT, info.id),
    FIELD(3, FIELD_FIXED, info.created_ns),
    FIELD(4, FIELD_FIXED, info.kind),
    FIELD(5, FIELD_FIXED, info.log),
    FIELD(6, FIELD_FLAG, durable),
    FIELD(7, FIELD_FIXED, boot),
    FIELD(8, FIELD_FLAG, info.for_suspend),
    FIELD(9, FIELD_FIXED, info.pid),
    FIELD(10, FIELD_FIXED, info.driver_version),
    FIELD(11, FIELD_FIXED, info.device_bytes),
    FIELD(12, FIELD_FIXED, info.changed_bytes),
    FIELD(13, FIELD_FIXED, info.stored_bytes),
    FIELD(14, FIELD_TEXT, info.tag),
    FIELD(15, FIELD_TEXT, info.command),
    FIELD(16, FIELD_TEXT, info.device_name),
    FIELD(17, FIELD_TEXT, info.reasons),
    FIELD(18, FIELD_FIXED, info.metadata),
    FIELD(19, FIELD_FLAG, info.for_dump),
    FIELD(20, FIELD_FLAG, info.partial),
    FIELD(21, FIELD_TEXT, info.engine),
    FIELD(22, FIELD_FIXED, info.capability),
    FIELD(23, FIELD_FIXED, info.needed_bytes),
    FIELD(24, FIELD_TEXT, info.driver_release),
    FIELD(25, FIELD_FIXED, lineage),
    FIELD(26, FIELD_FLAG, transient),
    FIELD(27, FIELD_FIXED, keep),
    FIELD(TAG_SEAL, FIELD_TEXT, seal),
};

void manifest_free(struct manifest *manifest) {
    free(TAKE(manifest->packs));
}

/* Without /proc, the life of this process stands in for the boot. */
static struct hash stand_in_boot;

static void draw_stand_in_boot(void) {
    if (getrandom(&stand_in_boot, sizeof stand_in_boot, 0) < 0)
        stand_in_boot = (struct hash){realtime_ns(), monotonic_ns()};
}

struct hash current_boot(void) {
    char uuid[36 + 1];
    host_read("/proc/sys/kernel/random", "boot_id", uuid, sizeof uuid);
    if (strlen(uuid) == sizeof uuid - 1)
        return hash_of(uuid, sizeof uuid - 1);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, draw_stand_in_boot);
    return stand_in_boot;
}

static size_t value_size(const struct manifest *manifest, const struct field *field) {
    const char *value = (const char *)manifest + field->offset;
    return field->type == FIELD_TEXT ? strnlen(value, field->size - 1) : field->size;
}

/* An older gpusnap does not repack a snapshot with a field that it does not know. */
static bool is_written(const struct manifest *manifest, const struct field *field) {
    return field->tag != TAG_SEAL || *manifest->seal;
}

size_t manifest_size(const struct manifest *manifest) {
    size_t size = sizeof(struct file_header) + sizeof(struct field_header) +
                  manifest->pack_count * sizeof(struct pack_ref) + sizeof(struct hash);
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (is_written(manifest, &fields[i]))
            size += sizeof(struct field_header) + value_size(manifest, &fields[i]);
    return size;
}

static char *put_field(char *next, uint16_t tag, const void *value, size_t size) {
    struct field_header header = {.tag = tag, .size = (uint32_t)size};
    next = mempcpy(next, &header, sizeof header);
    return size ? mempcpy(next, value, size) : next;
}

int manifest_write(const struct manifest *manifest, int fd) {
    size_t size = manifest_size(manifest);
    if (size > MANIFEST_SIZE_MAX)
        return -EOVERFLOW;
    AUTO_FREE char *bytes = malloc(size);
    if (!bytes)
        return -ENOMEM;

    struct file_header header = {.magic = MANIFEST_MAGIC, .version = MANIFEST_VERSION};
    char *next = mempcpy(bytes, &header, sizeof header);
    next =
        put_field(next, TAG_PACKS, manifest->packs, manifest->pack_count * sizeof *manifest->packs);
    for (const struct field *field = fields; field < fields + COUNT_OF(fields); field++)
        if (is_written(manifest, field))
            next = put_field(next, field->tag, (const char *)manifest + field->offset,
                             value_size(manifest, field));
    struct hash checksum = hash_of(bytes, size - sizeof checksum);
    memcpy(next, &checksum, sizeof checksum);
    return file_write(fd, bytes, size, 0);
}

static int malformed(void) {
    return fail(OUTCOME_DAMAGED, "is damaged: its file is malformed");
}

static int too_new(const char *what, unsigned number) {
    return fail(OUTCOME_REFUSED, "is from a newer gpusnap (%s %u)", what, number);
}

static int take_packs(struct manifest *manifest, const char *value, size_t size) {
    if (manifest->packs || size % sizeof *manifest->packs)
        return malformed();
    manifest->pack_count = size / sizeof *manifest->packs;
    manifest->packs = calloc(manifest->pack_count + 1, sizeof *manifest->packs);
    if (!manifest->packs)
        return fail_memory();
    memcpy(manifest->packs, value, size);
    for (size_t i = 0; i < manifest->pack_count; i++)
        if (!pack_ref_is_sound(&manifest->packs[i]))
            return malformed();
    return 0;
}

static int take_field(struct manifest *manifest, struct field_header header, const char *value) {
    if (header.tag == TAG_PACKS)
        return take_packs(manifest, value, header.size);
    const struct field *field = fields;
    while (field->tag != header.tag)
        if (++field == fields + COUNT_OF(fields)) {
            manifest->has_unknown_fields = true;
            return header.flags & FIELD_ESSENTIAL ? too_new("field", header.tag) : 0;
        }

    char *member = (char *)manifest + field->offset;
    if (field->type == FIELD_TEXT)
        memcpy(member, value, MIN(header.size, field->size - 1));
    else if (header.size != field->size || (field->type == FIELD_FLAG && *value & ~1))
        return malformed();
    else
        memcpy(member, value, header.size);
    return 0;
}

static int decode(const char *bytes, size_t size, const char *id, struct manifest *manifest) {
    struct file_header header;
    struct hash checksum;
    const char *end = bytes + size - sizeof checksum;
    memcpy(&header, bytes, sizeof header);
    memcpy(&checksum, end, sizeof checksum);
    if (memcmp(header.magic, MANIFEST_MAGIC, sizeof header.magic) != 0 ||
        !hash_equal(checksum, hash_of(bytes, size - sizeof checksum)))
        return fail(OUTCOME_DAMAGED, "is damaged: its file does not match its checksum");
    if (header.version != MANIFEST_VERSION)
        return too_new("format", header.version);

    for (const char *next = bytes + sizeof header; next < end;) {
        struct field_header field;
        memcpy(&field, next, sizeof field); /* at worst, this reads into the checksum */
        next += sizeof field;
        if (next > end || field.size > end - next)
            return malformed();
        TRY(take_field(manifest, field, next));
        next += field.size;
    }
    (void)tag_normalize(manifest->info.tag, manifest->info.tag); /* it may be as it was typed */
    unsigned kind = manifest->info.kind;
    if (!manifest->packs || strcasecmp(manifest->info.id, id) != 0 || kind == 0)
        return malformed();
    return kind > SNAPSHOT_PROCESS ? too_new("kind", kind) : 0;
}

/* A shortage says nothing of the file; any other error makes the snapshot unreadable. */
static int unreadable(int error) {
    return failure_set_errno(error, "cannot be read") ? -OUTCOME_RETRY : -OUTCOME_DAMAGED;
}

static int about(const char *id, int result) {
    return result < 0 ? fail(-result, "snapshot %s %s", id, failure_text()) : 0;
}

static int read_and_decode(int fd, const char *id, struct manifest *manifest) {
    struct stat status;
    if (fstat(fd, &status) < 0)
        return unreadable(errno);
    size_t size = (size_t)status.st_size;
    if (size < sizeof(struct file_header) + sizeof(struct hash) || size > MANIFEST_SIZE_MAX)
        return fail(OUTCOME_DAMAGED, "is damaged: its file holds %s", size_text(size).text);
    AUTO_FREE char *bytes = malloc(size);
    int error = bytes ? pread_all(fd, bytes, size, 0) : ENOMEM;
    return error ? unreadable(error) : decode(bytes, size, id, manifest);
}

int manifest_read(int fd, const char *id, struct manifest *manifest) {
    return about(id, read_and_decode(fd, id, manifest));
}

int manifest_open(const struct store *store, const char *id, int flags, int *ret_fd) {
    uint64_t number;
    int fd = -ENOENT;
    if (store->snapshots >= 0 && file_name_parse(id, "", &number))
        fd = file_open(store->snapshots, file_name(number, SNAPSHOT_SUFFIX).text, flags);
    if (fd == -ENOENT)
        return fail(OUTCOME_MISSING, "there is no snapshot %s in %s", id, store->path);
    if (fd < 0 && flags != O_RDONLY)
        return fail_errno(-fd, "cannot change snapshot %s in %s", id, store->path);
    *ret_fd = fd;
    return fd < 0 ? about(id, unreadable(-fd)) : 0;
}

bool manifest_is_listed(const struct store *store, const char *id) {
    AUTO_FILE int fd = -1;
    return manifest_open(store, id, O_RDONLY, &fd) != -OUTCOME_MISSING;
}

static int stat_listed(const struct store *store, const char *id, struct stat *ret_status) {
    struct file_name name = file_name(strtoull(id, NULL, 16), SNAPSHOT_SUFFIX);
    return fstatat(store->snapshots, name.text, ret_status, 0);
}

/* Waits out an exclusive lock, which unlike a pin excludes a shared one too. Returns 0 or a
 * negative errno. */
static int take_lock(int fd, int operation) {
    if (file_lock(fd, operation, 0) == 0)
        return 0;
    TRY(file_lock(fd, LOCK_SH, monotonic_ns() + LOCK_WAIT_NS));
    return file_lock(fd, operation, 0);
}

int manifest_lock(const struct store *store, const char *id, int operation, int *ret_fd) {
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        file_close_locked(ret_fd); /* it has been forgotten or repacked meanwhile */
        /* NFS locks only a writable file. */
        TRY(manifest_open(store, id, operation == LOCK_EX ? O_RDWR : O_RDONLY, ret_fd));
        int error = take_lock(*ret_fd, operation);
        struct stat locked, listed;
        if (fstat(*ret_fd, &locked) < 0 || stat_listed(store, id, &listed) < 0) {
            if (errno == ENOENT || errno == ESTALE)
                continue;
            error = -errno;
        } else if (locked.st_ino != listed.st_ino) {
            continue;
        }
        if (error == -EWOULDBLOCK && operation == LOCK_EX)
            return fail(OUTCOME_REFUSED,
                        "snapshot %s is pinned by a suspended process, or is being read; resume or "
                        "end that process first",
                        id);
        return error ? fail_errno(-error, "cannot lock snapshot %s", id) : 0;
    }
    return fail(OUTCOME_RETRY, "cannot lock snapshot %s, whose file keeps changing", id);
}

/* A time in whole seconds may have been rounded down, by the file system or by a copy. */
uint64_t manifest_written_ns(const struct store *store, const char *id) {
    struct stat status;
    if (stat_listed(store, id, &status) < 0)
        return UINT64_MAX;
    uint64_t fraction_ns = status.st_mtim.tv_nsec ? (uint64_t)status.st_mtim.tv_nsec : 2 * NS_PER_S;
    return (uint64_t)status.st_mtim.tv_sec * NS_PER_S + fraction_ns;
}

/* Another host's locks cannot be seen, so there age must tell. */
bool manifest_is_stray(const struct store *store, const struct manifest *manifest) {
    if (!manifest->info.for_dump && !manifest->transient)
        return false;
    if (lineage_is_known(&manifest->lineage) && hash_equal(manifest->boot, current_boot()))
        return !lineage_is_locked(&manifest->lineage, store, manifest->info.for_dump);
    return manifest->info.created_ns + STRAY_AGE_NS <= realtime_ns();
}

struct walk {
    const struct store *store;
    manifest_visitor *visit;
    void *context;
};

static int visit_file(void *context, const char *name) {
    const struct walk *walk = context;
    uint64_t number;
    if (!file_name_parse(name, SNAPSHOT_SUFFIX, &number))
        return 0;
    struct file_name id = file_name(number, "");
    AUTO_FILE int fd = -1;
    AUTO_MANIFEST struct manifest manifest = {0};
    int result = manifest_open(walk->store, id.text, O_RDONLY, &fd);
    if (result == 0)
        result = manifest_read(fd, id.text, &manifest);
    if (result == -OUTCOME_MISSING) /* forgotten since the folder was read */
        return 0;
    if (result == -OUTCOME_RETRY)
        return result;
    return walk->visit(walk->context, id.text, result, result < 0 ? NULL : &manifest);
}

int manifest_each(const struct store *store, manifest_visitor *visit, void *context) {
    return folder_each(store->snapshots, visit_file, &(struct walk){store, visit, context});
}
