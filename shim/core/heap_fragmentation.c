#include "shim/core/heap_fragmentation.h"

#include <malloc.h>
#include <unistd.h>

#include "common/base/util.h"

#define PADDING_MAX (64 * KIB) /* below the size that malloc may map by itself */
#define PADDING_MIN 16

static enum {
    NO_HOLES,
    HOLES,
    FILLED
} _Atomic state;
static void *paddings; /* each starts with a pointer to the next, and is otherwise never touched */

void heap_holes_note(void) {
    if (state == NO_HOLES)
        state = HOLES;
}

/* malloc takes from the top of the heap only when no hole is large enough. Under another allocator
 * no block lies in this heap, and none is kept. */
void heap_holes_fill(void) {
    if (state != HOLES || gettid() != getpid())
        return;
    state = FILLED;
    struct mallinfo2 heap = mallinfo2();
    uintptr_t top = (uintptr_t)sbrk(0) - heap.keepcost;
    size_t left = heap.fordblks;
    for (size_t size = PADDING_MAX; size >= PADDING_MIN; size /= 2) {
        for (; left >= size; left -= size) {
            void **padding = malloc(size);
            if (top - (uintptr_t)padding > heap.arena) {
                free(padding);
                break;
            }
            *padding = paddings;
            paddings = padding;
        }
    }
}
