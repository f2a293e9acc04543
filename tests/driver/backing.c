#include "tests/driver/backing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/driver/capacity.h"
#include "tests/driver/gpus.h"
#include "tests/driver/parcel.h"

#define PAGE (64 * KIB)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

/* A page is stored, or else all of its bytes are the same. */
enum page_state {
    PAGE_GARBAGE,
    PAGE_ZEROS,
    PAGE_STORED
};

struct backing {
    CUdevice device; /* which it counts against, or CU_DEVICE_CPU */
    uint64_t size;
    char *bytes;
    uint8_t *states; /* of each page; they follow the bytes */
    bool is_shared;
    int parcel;  /* what exports are copies of, or -1 */
    void *claim; /* what stands for shared memory in the device file, or NULL */
    unsigned loans;
    int lent; /* the contents, while there are loans */
};

pthread_mutex_t access_lock = PTHREAD_MUTEX_INITIALIZER;
static size_t shared_count;

static uint64_t with_states(uint64_t size) {
    return size + size / PAGE;
}

static int repeated_byte(enum page_state state) {
    return state == PAGE_GARBAGE ? 0xdb : 0;
}

static void place(struct backing *backing, char *bytes) {
    backing->bytes = bytes;
    backing->states = (uint8_t *)bytes + backing->size;
}

/* A shared mapping can be mapped again elsewhere, and there no page's state would be kept up. */
static CUresult host_backing_new(uint64_t size, struct backing **ret_backing) {
    char *bytes = mmap(NULL, with_states(size), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(bytes != MAP_FAILED, OUT_OF_MEMORY);
    struct backing backing = {.device = CU_DEVICE_CPU, .size = size, .parcel = -1};
    place(&backing, bytes);
    memset(backing.states, PAGE_STORED, size / PAGE);
    *ret_backing = duplicate(&backing, sizeof backing);
    return CUDA_SUCCESS;
}

CUresult backing_new(CUdevice device, uint64_t size, struct backing **ret_backing) {
    if (device == CU_DEVICE_CPU)
        return host_backing_new(size, ret_backing);
    CHECK(capacity_take(device, size));
    char *bytes = mmap(NULL, with_states(size), PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) {
        capacity_return(device, size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    struct backing backing = {.device = device, .size = size, .parcel = -1};
    place(&backing, bytes);
    *ret_backing = duplicate(&backing, sizeof backing);
    return CUDA_SUCCESS;
}

void backing_free(struct backing *backing) {
    munmap(backing->bytes, with_states(backing->size));
    close_pointed(&backing->parcel);
    if (backing->claim)
        claim_drop(backing->claim);
    else if (backing->device != CU_DEVICE_CPU)
        capacity_return(backing->device, backing->size);
    shared_count -= backing->is_shared;
    free(backing);
}

uint64_t backing_size(const struct backing *backing) {
    return backing->size;
}

bool backing_any_is_shared(void) {
    return shared_count;
}

static char *map_shared(int fd, uint64_t size) {
    char *bytes = mmap(NULL, with_states(size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    madvise(bytes, with_states(size), MADV_DONTFORK);
    return bytes;
}

static void move_contents(struct backing *backing, char *bytes) {
    LOCK_SCOPE(&access_lock);
    for (uint64_t offset = 0; offset < backing->size; offset += PAGE)
        if (backing->states[offset / PAGE] == PAGE_STORED)
            memcpy(bytes + offset, backing->bytes + offset, PAGE);
    memcpy(bytes + backing->size, backing->states, backing->size / PAGE);
    munmap(backing->bytes, with_states(backing->size));
    place(backing, bytes);
}

/* Memory is private until its first export, so that CRIU carries it like any other. */
static CUresult share(struct backing *backing, const CUmemAllocationProp *properties) {
    CLEANUP(parcel_close)
    struct parcel parcel = {
        .label = {gpu_of(backing->device)->serial, backing->size, *properties},
        .contents = memfd_create("simcuda-memory", MFD_CLOEXEC),
        .claim = claim_open(),
    };
    REQUIRE(ftruncate(parcel.contents, (off_t)with_states(backing->size)) == 0, OPERATING_SYSTEM);
    backing->parcel = parcel_wrap(&parcel);
    char *bytes = backing->parcel < 0 ? NULL : map_shared(parcel.contents, backing->size);
    if (!bytes) {
        close_pointed(&backing->parcel);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    move_contents(backing, bytes);
    if (parcel.claim >= 0) {
        capacity_hand_over(backing->device, backing->size, parcel.claim);
        backing->claim = claim_keep(parcel.claim);
    }
    backing->is_shared = true;
    shared_count++;
    return CUDA_SUCCESS;
}

CUresult backing_export(struct backing *backing, const CUmemAllocationProp *properties,
                        int *ret_fd) {
    REQUIRE(backing->device != CU_DEVICE_CPU, NOT_SUPPORTED);
    if (!backing->is_shared)
        CHECK(share(backing, properties));
    REQUIRE(backing->parcel >= 0, INVALID_VALUE);
    int fd = fcntl(backing->parcel, F_DUPFD_CLOEXEC, 0);
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    return ANSWER(ret_fd, fd);
}

CUresult backing_import(int fd, struct backing **ret_backing, CUmemAllocationProp *ret_properties) {
    CLEANUP(parcel_close) struct parcel parcel = {.contents = -1, .claim = -1};
    REQUIRE(parcel_peek(fd, &parcel), UNKNOWN);
    struct backing backing = {.size = parcel.label.size, .is_shared = true, .parcel = -1};
    CHECK(gpu_device(parcel.label.gpu_serial, &backing.device));

    /* With no device file, each process has devices of its own. */
    if (parcel.claim < 0)
        CHECK(capacity_take(backing.device, backing.size));
    else
        backing.claim = claim_keep(parcel.claim);
    char *bytes = map_shared(parcel.contents, backing.size);
    if (!bytes)
        abort();
    place(&backing, bytes);
    shared_count++;
    *ret_backing = duplicate(&backing, sizeof backing);
    *ret_properties = parcel.label.properties;
    ret_properties->location.id = backing.device;
    return CUDA_SUCCESS;
}

CUresult backing_lend(struct backing *backing, int *ret_fd) {
    if (!backing->loans) {
        backing->lent = memfd_create("simcuda-memory", MFD_CLOEXEC);
        bool has_size = ftruncate(backing->lent, (off_t)with_states(backing->size)) == 0;
        char *bytes = has_size ? map_shared(backing->lent, backing->size) : NULL;
        if (!bytes) {
            close_pointed(&backing->lent);
            return CUDA_ERROR_MAP_FAILED;
        }
        move_contents(backing, bytes);
    }
    backing->loans++;
    return ANSWER(ret_fd, backing->lent);
}

/* Private again, for the sake of the allocations that share the block and may be checkpointed. */
void backing_end_loan(struct backing *backing) {
    if (--backing->loans)
        return;
    close_pointed(&backing->lent);
    char *bytes = mmap(NULL, with_states(backing->size), PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    if (bytes != MAP_FAILED)
        move_contents(backing, bytes);
}

CUresult backing_borrow(int fd, uint64_t size, struct backing **ret_backing) {
    struct stat status;
    REQUIRE(fstat(fd, &status) == 0 && (uint64_t)status.st_size == with_states(size),
            INVALID_HANDLE);
    char *bytes = map_shared(fd, size);
    REQUIRE(bytes, MAP_FAILED);
    struct backing backing = {.device = CU_DEVICE_CPU, .size = size, .parcel = -1};
    place(&backing, bytes);
    *ret_backing = duplicate(&backing, sizeof backing);
    return CUDA_SUCCESS;
}

void backing_expose(const struct backing *backing, uint64_t start, CUmemAccess_flags access) {
    long result = access ? syscall(SYS_mremap, backing->bytes, 0L, backing->size,
                                   (long)(MREMAP_MAYMOVE | MREMAP_FIXED), start)
                         : syscall(SYS_mmap, start, backing->size, (long)PROT_NONE,
                                   (long)(ANONYMOUS | MAP_FIXED), -1L, 0L);
    if (result < 0 || (access == CU_MEM_ACCESS_FLAGS_PROT_READ &&
                       mprotect((void *)start, backing->size, PROT_READ) < 0))
        abort();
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
