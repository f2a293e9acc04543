/* Inaccessible mappings over the addresses that globals have left. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Guards as many of these pages as are free. Of the guards that are not for good, only the latest
 * stand, so that a process can suspend any number of times. For the engine. */
void guard_pages_add(uint64_t start, uint64_t size, bool for_good);

/* Whether the whole range is guarded for good. For the engine. */
bool guard_pages_hold(uint64_t start, uint64_t size);

/* Guard pages at a new address, or 0. */
uint64_t guard_pages_anywhere(uint64_t size);

/* Whether the host can read either end of the range. */
bool is_host_memory(uint64_t start, uint64_t size);
