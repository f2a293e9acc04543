#include "common/module/bounded_read.h"

#include "common/base/util.h"

int bounded_slice(const struct image_source *source, uint64_t offset, uint64_t size,
                  struct image_source *ret_slice) {
    if (offset > source->size || size > source->size - offset)
        return fail_malformed("a part of it lies past its end");

    struct image_source slice = *source;
    if (slice.bytes)
        slice.bytes = (const char *)slice.bytes + offset;
    else
        slice.offset += offset;
    slice.size = size;
    *ret_slice = slice;
    return 0;
}

static int read_whole(const struct image_source *source, void *buffer) {
    if (source->bytes) {
        memcpy(buffer, source->bytes, source->size);
        return 0;
    }
    int error = pread_all(source->fd, buffer, source->size, source->offset);
    return error ? fail_errno(error, "cannot read a module image") : 0;
}

int bounded_read(const struct image_source *source, uint64_t offset, uint64_t size, void *buffer) {
    struct image_source slice;
    TRY(bounded_slice(source, offset, size, &slice));
    return read_whole(&slice, buffer);
}

int bounded_copy(const struct image_source *source, uint64_t offset, uint64_t size,
                 void *ret_pointer) {
    struct image_source slice;
    TRY(bounded_slice(source, offset, size, &slice));
    AUTO_FREE char *copy = malloc(size + 1);
    if (!copy)
        return fail_memory();
    TRY(read_whole(&slice, copy));
    copy[size] = '\0';
    *(void **)ret_pointer = TAKE(copy);
    return 0;
}
