#include "shim/core/notices.h"

#include <sched.h>
#include <stdatomic.h>

#include "common/base/util.h"

void notices_add(struct notices *notices, int serial, const void *content, size_t size) {
    static atomic_flag lock = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&lock))
        (void)sched_yield();
    size_t count = notices->count, place = count;
    while (place && notices->items[place - 1].serial != serial)
        place--;
    if (!place && count < COUNT_OF(notices->items)) {
        notices->items[count].serial = serial;
        memcpy(notices->items[count].content, content, size);
        notices->count++;
    }
    atomic_flag_clear(&lock);
}
