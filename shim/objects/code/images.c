#include "shim/objects/code/images.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/stat.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "common/base/failure.h"
#include "common/base/util.h"
#include "shim/objects/code/file_backing.h"

/* Below this, a copy costs less than the search for a file. */
#define ALWAYS_COPIED_MAX 16384

struct image {
    struct hash key; /* of its bytes, or else its file and offset */
    unsigned users;
    UT_hash_handle hh;

    struct backing_file *file; /* NULL if it is in `bytes` */
    uint64_t offset, size;

    pthread_mutex_t lock; /* for the rest */
    atomic_bool parsed;
    struct image_symbols symbols;
    struct blob stored;
    _Alignas(16) unsigned char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct image *images;

/* Takes over the draft's reference to its file. */
static struct image *share(const struct image *draft, const void *bytes) {
    LOCK_SCOPE(&lock);
    struct image *image = NULL;
    HASH_FIND(hh, images, &draft->key, sizeof draft->key, image);
    if (image) {
        backing_file_release(draft->file);
        image->users++;
        return image;
    }
    image = malloc(sizeof *image + (bytes ? draft->size + 1 : 0));
    if (image) {
        *image = *draft;
        image->users = 1;
        pthread_mutex_init(&image->lock, NULL);
        if (bytes)
            *(char *)mempcpy(image->bytes, bytes, draft->size) = '\0';
        HASH_ADD(hh, images, key, sizeof image->key, image);
    }
    if (image && image->hh.tbl)
        return image;
    free(image);
    backing_file_release(draft->file);
    (void)fail_memory();
    return NULL;
}

struct image *image_from_bytes(const void *bytes, size_t size) {
    return share(&(struct image){.key = hash_of(bytes, size), .size = size}, bytes);
}

struct image *image_from_memory(const void *loaded) {
    const void *bytes = NULL;
    size_t size = 0;
    if (image_locate(loaded, &bytes, &size) < 0)
        return NULL;
    struct image draft = {.size = size};
    if (size > ALWAYS_COPIED_MAX)
        draft.file = backing_file_find(bytes, size, &draft.offset);
    if (!draft.file)
        return image_from_bytes(bytes, size);
    draft.key = (struct hash){(uintptr_t)draft.file, draft.offset};
    return share(&draft, NULL);
}

/* Such files are mostly in compile caches, which get rewritten, so this one is copied. */
struct image *image_from_file(const char *path) {
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0) {
        (void)fail_errno(errno, "cannot read %s", path);
        return NULL;
    }
    size_t size = (size_t)status.st_size;
    AUTO_FREE char *bytes = calloc(1, size + 1);
    int error = bytes ? pread_all(fd, bytes, size, 0) : ENOMEM;
    if (error) {
        (void)fail_errno(error, "cannot read %s", path);
        return NULL;
    }
    bool is_unterminated_text = strlen(bytes) == size;
    return image_from_bytes(bytes, size + is_unterminated_text);
}

struct image *image_retain(struct image *image) {
    LOCK_SCOPE(&lock);
    image->users++;
    return image;
}

void image_release(struct image *image) {
    if (!image)
        return;
    LOCK_SCOPE(&lock);
    if (--image->users > 0)
        return;
    HASH_DEL(images, image);
    backing_file_release(image->file);
    image_symbols_free(&image->symbols);
    free(image);
}

const void *image_bytes(const struct image *image) {
    return image->file ? NULL : image->bytes;
}

static int source_of(const struct image *image, struct image_source *ret_source) {
    int fd = image->file ? backing_file_fd(image->file) : 0;
    TRY(fd);
    *ret_source =
        (struct image_source){image->file ? NULL : image->bytes, fd, image->offset, image->size};
    return 0;
}

bool image_is_parsed(const struct image *image) {
    return image->parsed;
}

int image_symbols(struct image *image, unsigned capability,
                  const struct image_symbols **ret_symbols) {
    LOCK_SCOPE(&image->lock);
    if (!image->parsed) {
        struct image_source source;
        TRY(source_of(image, &source));
        TRY(image_symbols_read(&source, capability, &image->symbols));
        image->parsed = true;
    }
    *ret_symbols = &image->symbols;
    return 0;
}

int image_store(struct image *image, struct store_writer *writer, struct blob *ret_blob) {
    LOCK_SCOPE(&image->lock);
    int reused = image->stored.size ? store_writer_reuse(writer, &image->stored) : 0;
    TRY(reused);
    if (!reused) {
        struct image_source source;
        TRY(source_of(image, &source));
        TRY(source.bytes ? store_writer_add_bytes(writer, source.bytes, source.size, &image->stored)
                         : store_writer_add_file(writer, source.fd, source.offset, source.size,
                                                 &image->stored));
    }
    *ret_blob = image->stored;
    return 0;
}

bool image_is(struct image *image, struct snapshot *snapshot, const struct blob *blob) {
    LOCK_SCOPE(&image->lock);
    if (image->size != blob->size || image->stored.size)
        return image->size == blob->size && hash_equal(image->stored.root, blob->root);

    struct image_source source;
    AUTO_FREE void *theirs = NULL;
    AUTO_FREE void *from_file = image->file ? malloc(image->size) : NULL;
    if (source_of(image, &source) < 0 || snapshot_load(snapshot, blob, &theirs) < 0 ||
        (image->file &&
         (!from_file || pread_all(source.fd, from_file, source.size, source.offset))))
        return false;
    return memcmp(from_file ? from_file : image->bytes, theirs, image->size) == 0;
}
