#include "tests/driver/backing.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/driver/capacity.h"

#define PAGE (64 * KIB)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

/* A page is stored, or else all of its bytes are the same. */
enum page_state {
    PAGE_GARBAGE,
    PAGE_ZEROS,
    PAGE_STORED
};

struct backing {
    CUdevice device;
    uint64_t size;
    char *bytes;
    uint8_t states[];
};

static int repeated_byte(enum page_state state) {
    return state == PAGE_GARBAGE ? 0xdb : 0;
}

CUresult backing_new(CUdevice device, uint64_t size, struct backing **ret_backing) {
    CHECK(capacity_take(device, size));
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) {
        capacity_return(device, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    struct backing *backing = allocate(sizeof *backing + size / PAGE);
    *backing = (struct backing){device, size, bytes};
    *ret_backing = backing;
    return CUDA_SUCCESS;
}

void backing_free(struct backing *backing) {
    munmap(backing->bytes, backing->size);
    capacity_return(backing->device, backing->size);
    free(backing);
}

void backing_read(const struct backing *backing, uint64_t offset, void *bytes, uint64_t size) {
    for (uint64_t done = 0, piece; done < size; done += piece, offset += piece) {
        piece = MIN(size - done, PAGE - offset % PAGE);
        enum page_state state = backing->states[offset / PAGE];
        if (state == PAGE_STORED)
            memcpy((char *)bytes + done, backing->bytes + offset, piece);
        else
            memset((char *)bytes + done, repeated_byte(state), piece);
    }
}

void backing_write(struct backing *backing, uint64_t offset, const void *bytes, uint64_t size) {
    for (uint64_t done = 0, piece; done < size; done += piece, offset += piece) {
        piece = MIN(size - done, PAGE - offset % PAGE);
        uint8_t *state = &backing->states[offset / PAGE];
        if (piece < PAGE && *state != PAGE_STORED)
            memset(backing->bytes + offset - offset % PAGE, repeated_byte(*state), PAGE);
        *state = piece == PAGE && !bytes ? PAGE_ZEROS : PAGE_STORED;
        if (bytes)
            memcpy(backing->bytes + offset, (const char *)bytes + done, piece);
        else if (*state == PAGE_STORED)
            memset(backing->bytes + offset, 0, piece);
    }
}

/* Straight from the kernel: a sanitizer would shadow these terabytes, which nothing ever reads. */
static uint64_t map_nothing(uint64_t hint, uint64_t size) {
    long start = syscall(SYS_mmap, hint, size, (long)PROT_NONE, (long)ANONYMOUS, -1L, 0L);
    return start < 0 ? 0 : (uint64_t)start;
}

void addresses_release(uint64_t start, uint64_t size) {
    if (start && size)
        syscall(SYS_munmap, start, size);
}

uint64_t addresses_reserve(uint64_t hint, uint64_t size, uint64_t alignment) {
    if (hint && hint % alignment == 0) {
        uint64_t start = map_nothing(hint, size);
        if (start == hint)
            return start;
        addresses_release(start, size);
    }
    uint64_t wide = size + alignment < size ? 0 : map_nothing(0, size + alignment);
    if (!wide)
        return 0;
    uint64_t start = round_up(wide, alignment);
    addresses_release(wide, start - wide);
    addresses_release(start + size, wide + alignment - start);
    return start;
}
