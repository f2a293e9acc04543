/* The device file is an array of shares. A process holds a record lock on its own, so the kernel
 * gives that share back however the process ends. A lock on the place of share 0 guards them all.
 */
#include "tests/driver/capacity.h"

#include <errno.h>
#include <fcntl.h>

struct share {
    uint64_t taken[DEVICES_MAX];
};

static struct share own_share;
static int file = -1;
static size_t own_slot;

static struct flock slot_lock(size_t slot, short type) {
    return (struct flock){.l_type = type, .l_start = (off_t)(slot * sizeof own_share), .l_len = 1};
}

static void insist(int error) {
    if (error) {
        complain("cannot use %s: %s", settings()->device_file, strerror(error));
        abort();
    }
}

static void set_guard(short type) {
    struct flock lock = slot_lock(0, type);
    while (fcntl(file, F_SETLKW, &lock) < 0)
        insist(errno == EINTR ? 0 : errno);
}

static bool is_held_by_another(size_t slot) {
    struct flock lock = slot_lock(slot, F_WRLCK);
    insist(fcntl(file, F_GETLK, &lock) < 0 ? errno : 0);
    return lock.l_type != F_UNLCK;
}

static void begin(void) {
    if (!settings()->device_file)
        return;
    if (file < 0)
        file = open(settings()->device_file, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    insist(file < 0 ? errno : 0);
    set_guard(F_WRLCK);
    for (size_t slot = 1; !own_slot; slot++) {
        struct flock lock = slot_lock(slot, F_WRLCK);
        if (!is_held_by_another(slot) && fcntl(file, F_SETLK, &lock) == 0)
            own_slot = slot;
    }
}

static void end(void) {
    if (file < 0)
        return;
    insist(pwrite_all(file, &own_share, sizeof own_share, own_slot * sizeof own_share));
    set_guard(F_UNLCK);
}

static uint64_t count_left(CUdevice device) {
    uint64_t taken = own_share.taken[device];
    struct share share;
    for (size_t slot = 1; file >= 0 && !pread_all(file, &share, sizeof share, slot * sizeof share);
         slot++)
        if (is_held_by_another(slot))
            taken += share.taken[device];
    return settings()->memory - MIN(taken, settings()->memory);
}

CUresult capacity_take(CUdevice device, uint64_t size) {
    begin();
    bool fits = size <= count_left(device);
    if (fits)
        own_share.taken[device] += size;
    end();
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void capacity_return(CUdevice device, uint64_t size) {
    begin();
    own_share.taken[device] -= size;
    end();
}

uint64_t capacity_left(CUdevice device) {
    begin();
    uint64_t left = count_left(device);
    end();
    return left;
}
