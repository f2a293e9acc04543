/* The device file is an array of shares. One counts while a claim, which is an open description of
 * the file, holds a lock on it, so the kernel gives it back however its holders end. A process's
 * lock on the place of share 0 guards them all. */
#include "tests/driver/capacity.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

#include "tests/driver/gpus.h"

#define CONTEXT_COST (32 * MIB)

struct share {
    uint64_t gpu_serial, bytes, contexts;
};

static struct holding {
    struct share share;
    size_t slot; /* or 0, while it is not in the file */
    void *claim;
} holdings[DEVICES_MAX];

static void insist(int error) {
    if (error) {
        complain("cannot use %s: %s", settings()->device_file, strerror(error));
        abort();
    }
}

static struct flock slot_lock(size_t slot) {
    return (struct flock){
        .l_type = F_WRLCK, .l_start = (off_t)(slot * sizeof(struct share)), .l_len = 1};
}

int claim_open(void) {
    if (!settings()->device_file)
        return -1;
    int file = open(settings()->device_file, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    insist(file < 0 ? errno : 0);
    return file;
}

/* A mapping refers to the description as a descriptor does. */
void *claim_keep(int claim) {
    void *kept = mmap(NULL, PAGE_BYTES, PROT_NONE, MAP_PRIVATE, claim, 0);
    insist(kept == MAP_FAILED || madvise(kept, PAGE_BYTES, MADV_DONTFORK) < 0 ? errno : 0);
    return kept;
}

void claim_drop(void *kept) {
    munmap(kept, PAGE_BYTES);
}

/* Closing any descriptor of the file ends the guard. */
static int open_guarded(void) {
    int file = claim_open();
    struct flock lock = slot_lock(0);
    while (file >= 0 && fcntl(file, F_SETLKW, &lock) < 0)
        insist(errno == EINTR ? 0 : errno);
    return file;
}

static bool is_held(int file, size_t slot) {
    struct flock lock = slot_lock(slot);
    insist(fcntl(file, F_OFD_GETLK, &lock) < 0 ? errno : 0);
    return lock.l_type != F_UNLCK;
}

static size_t lock_free_slot(int claim) {
    for (size_t slot = 1;; slot++) {
        struct flock lock = slot_lock(slot);
        if (fcntl(claim, F_OFD_SETLK, &lock) == 0)
            return slot;
        insist(errno == EAGAIN ? 0 : errno);
    }
}

static void write_share(int file, size_t slot, struct share share) {
    insist(pwrite_all(file, &share, sizeof share, slot * sizeof share));
}

/* The first time, the guarded description becomes the holding's claim. */
static void publish(int file, CUdevice device) {
    struct holding *holding = &holdings[device];
    if (file < 0)
        return;
    if (!holding->slot) {
        holding->slot = lock_free_slot(file);
        holding->claim = claim_keep(file);
    }
    holding->share.gpu_serial = gpu_of(device)->serial;
    write_share(file, holding->slot, holding->share);
}

static struct share sum_of_others(int file, CUdevice device) {
    struct share sum = {0}, share;
    for (size_t slot = 1; file >= 0 && !pread_all(file, &share, sizeof share, slot * sizeof share);
         slot++)
        if (slot != holdings[device].slot && share.gpu_serial == gpu_of(device)->serial &&
            is_held(file, slot)) {
            sum.bytes += share.bytes;
            sum.contexts += share.contexts;
        }
    return sum;
}

static CUresult take(CUdevice device, uint64_t bytes, uint64_t contexts) {
    AUTO_CLOSE int file = open_guarded();
    struct share *own = &holdings[device].share, others = sum_of_others(file, device);
    REQUIRE(!gpus_host()->is_exclusive || !others.contexts || !(own->contexts + contexts),
            DEVICE_UNAVAILABLE);
    uint64_t memory = gpus_host()->memory;
    REQUIRE(bytes <= memory && others.bytes + own->bytes + bytes <= memory, OUT_OF_MEMORY);
    own->bytes += bytes;
    own->contexts += contexts;
    publish(file, device);
    return CUDA_SUCCESS;
}

CUresult capacity_take(CUdevice device, uint64_t size) {
    return take(device, size, 0);
}

CUresult capacity_take_context(CUdevice device) {
    return take(device, CONTEXT_COST, 1);
}

void capacity_return(CUdevice device, uint64_t size) {
    AUTO_CLOSE int file = open_guarded();
    holdings[device].share.bytes -= size;
    publish(file, device);
}

void capacity_return_context(CUdevice device) {
    holdings[device].share.contexts--;
    capacity_return(device, CONTEXT_COST);
}

void capacity_hand_over(CUdevice device, uint64_t size, int claim) {
    AUTO_CLOSE int file = open_guarded();
    write_share(file, lock_free_slot(claim), (struct share){gpu_of(device)->serial, size, 0});
    holdings[device].share.bytes -= size;
    publish(file, device);
}

uint64_t capacity_left(CUdevice device) {
    AUTO_CLOSE int file = open_guarded();
    uint64_t taken = sum_of_others(file, device).bytes + holdings[device].share.bytes;
    return gpus_host()->memory - MIN(taken, gpus_host()->memory);
}

void capacity_leave(void) {
    AUTO_CLOSE int file = open_guarded();
    for (struct holding *holding = holdings; holding < holdings + DEVICES_MAX; holding++) {
        if (!holding->slot)
            continue;
        write_share(file, holding->slot, (struct share){0});
        claim_drop(holding->claim);
        holding->slot = 0;
    }
}

CUresult capacity_rejoin(void) {
    for (CUdevice device = 0; device < DEVICES_MAX; device++) {
        CUresult result = holdings[device].share.bytes ? take(device, 0, 0) : CUDA_SUCCESS;
        if (result != CUDA_SUCCESS) {
            capacity_leave();
            return result;
        }
    }
    return CUDA_SUCCESS;
}
