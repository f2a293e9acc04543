#include "common/base/huge_pages.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "common/base/util.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HEAD_SIZE 64 /* holds the size of the mapping, or 0 */

void *huge_map(size_t size) {
    char *area =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return NULL;
    size_t slack = round_up((uintptr_t)area, HUGE_PAGE) - (uintptr_t)area;
    if (slack)
        (void)munmap(area, slack);
    (void)munmap(area + slack + size, HUGE_PAGE - slack);
    (void)madvise(area + slack, size, MADV_HUGEPAGE);
    return area + slack;
}

void *huge_map_file(int fd, uint64_t offset, size_t size) {
    void *pages = huge_map(size);
    if (!pages ||
        (mmap(pages, size, PROT_READ, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) == pages &&
         madvise(pages, size, MADV_DONTFORK) == 0))
        return pages;
    (void)munmap(pages, size);
    return NULL;
}

static long thread_faults(void) {
    struct rusage usage = {0};
    (void)getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
}

bool huge_page_backs(const void *address) {
    long before = thread_faults();
    void *page = (void *)((uintptr_t)address / HUGE_PAGE * HUGE_PAGE);
    return madvise(page, HUGE_PAGE, MADV_POPULATE_READ) == 0 && thread_faults() - before == 1;
}

bool huge_collapse(int fd, uint64_t offset, size_t size) {
    void *pages = huge_map_file(fd, offset, size);
    bool is_done = pages && madvise(pages, size, MADV_COLLAPSE) == 0;
    if (pages)
        (void)munmap(pages, size);
    return is_done;
}

void *huge_calloc(size_t count, size_t item_size) {
    size_t size;
    if (__builtin_mul_overflow(count, item_size, &size) || size > PTRDIFF_MAX)
        return NULL;
    size_t mapped = size < HUGE_PAGE / 2 ? 0 : round_up(HEAD_SIZE + size, HUGE_PAGE);
    size_t *head = mapped ? huge_map(mapped) : calloc(1, HEAD_SIZE + size);
    if (!head)
        return NULL;
    *head = mapped;
    return (char *)head + HEAD_SIZE;
}

void huge_free(void *array) {
    size_t *head = array ? (size_t *)((char *)array - HEAD_SIZE) : NULL;
    if (head && *head)
        (void)munmap(head, *head);
    else
        free(head);
}
