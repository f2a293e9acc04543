#include "tests/driver/region.h"

#include <errno.h>
#include <search.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tests/driver/managed.h"

/* It changes only under both the driver's lock and access_lock. */
static void *tree;

/* Regions that overlap compare equal. */
static int compare_regions(const void *left_region, const void *right_region) {
    const struct region *left = left_region, *right = right_region;
    if (left->start < right->start)
        return right->start - left->start < left->size ? 0 : -1;
    return left->start - right->start < right->size ? 0 : 1;
}

void region_publish(struct region *region) {
    LOCK_SCOPE(&access_lock);
    if (!tsearch(region, &tree, compare_regions))
        abort();
}

void region_withdraw(struct region *region) {
    LOCK_SCOPE(&access_lock);
    tdelete(region, &tree, compare_regions);
}

struct region *region_overlapping(uint64_t start, uint64_t size) {
    struct region **found =
        tfind(&(struct region){.start = start, .size = size}, &tree, compare_regions);
    return found ? *found : NULL;
}

struct search {
    bool (*matches)(const struct region *region);
    bool found;
};

static void visit(const void *node, VISIT order, void *argument) {
    (void)order;
    struct search *search = argument;
    search->found |= search->matches(*(struct region *const *)node);
}

bool region_exists(bool (*matches)(const struct region *region)) {
    struct search search = {matches, false};
    twalk_r(tree, visit, &search);
    return search.found;
}

static bool grants(CUmemAccess_flags access, bool write) {
    return access >= (write ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ);
}

static bool permits(const struct region *region, const struct context *kernel_context, bool write) {
    if (region->kind != REGION_MAPPED && region->kind != REGION_POOLED)
        return !kernel_context || !region->backing || region->device == kernel_context->device ||
               region->object.context == kernel_context ||
               kernel_context->peers & 1U << region->device;
    if (kernel_context)
        return grants(region->access[kernel_context->device], write);
    for (CUdevice device = 0; device < DEVICES_MAX; device++)
        if (grants(region->access[device], write))
            return true;
    return grants(region->host_access, write);
}

static uint64_t bytes_from(const struct region *region, uint64_t address) {
    return region->start + region->size - address;
}

bool region_covers(uint64_t start, uint64_t size, bool write) {
    for (bool first = true;; first = false) {
        const struct region *region = region_at(start);
        if (!region || !permits(region, NULL, write) || (!first && region->kind != REGION_MAPPED))
            return false;
        uint64_t piece = bytes_from(region, start);
        if (size <= piece)
            return true;
        if (region->kind != REGION_MAPPED)
            return false;
        start += piece;
        size -= piece;
    }
}

static void move_piece(const struct region *region, uint64_t address, void *bytes, uint64_t size,
                       bool write) {
    uint64_t offset = address - region->mapping_start;
    if (region->backing && write)
        backing_write(region->backing, offset, bytes, size);
    else if (region->backing)
        backing_read(region->backing, offset, bytes, size);
    else if (!bytes)
        memset((void *)address, 0, size);
    else
        memmove(write ? (void *)address : bytes, write ? bytes : (void *)address, size);
}

static CUresult move(const struct context *kernel_context, uint64_t address, char *bytes,
                     uint64_t size, bool write) {
    for (uint64_t done = 0, piece; done < size; done += piece, address += piece) {
        LOCK_SCOPE(&access_lock);
        const struct region *region = region_at(address);
        REQUIRE(region && permits(region, kernel_context, write), ILLEGAL_ADDRESS);
        piece = MIN(MIN(size - done, bytes_from(region, address)), GRANULE);
        if (kernel_context && region->kind == REGION_MANAGED)
            managed_touch(region, address, piece, kernel_context->device);
        move_piece(region, address, bytes ? bytes + done : NULL, piece, write);
    }
    return CUDA_SUCCESS;
}

CUresult device_read(const struct context *kernel_context, uint64_t address, void *bytes,
                     uint64_t size) {
    return move(kernel_context, address, bytes, size, false);
}

CUresult device_write(const struct context *kernel_context, uint64_t address, const void *bytes,
                      uint64_t size) {
    return move(kernel_context, address, (void *)bytes, size, true);
}

CUresult device_copy(const struct context *kernel_context, uint64_t to, uint64_t from,
                     uint64_t size) {
    char buffer[16 * KIB];
    for (uint64_t done = 0, piece; done < size; done += piece) {
        piece = MIN(size - done, sizeof buffer);
        CHECK(device_read(kernel_context, from + done, buffer, piece));
        CHECK(device_write(kernel_context, to + done, buffer, piece));
    }
    return CUDA_SUCCESS;
}

/* A real kernel is no thread of the process, so racing with one is not the program's fault. */
__attribute__((no_sanitize("thread"), noinline)) static int read_racing(uint64_t address) {
    return *(volatile int *)address;
}

CUresult device_poll(const struct context *kernel_context, uint64_t address, int *ret_flag) {
    {
        LOCK_SCOPE(&access_lock);
        const struct region *region = region_at(address);
        if (region && !region->backing)
            return ANSWER(ret_flag, read_racing(address));
    }
    return device_read(kernel_context, address, ret_flag, sizeof *ret_flag);
}

bool host_can_read(uint64_t address) {
    char byte;
    struct iovec to = {&byte, 1}, from = {(void *)address, 1};
    int saved_errno = errno;
    bool faults = process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
    errno = saved_errno;
    return address && !faults;
}
