/* The generators that are reached through Python. */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether the library is a Python that is running. The other functions are then about that one. */
bool python_find(const struct dl_phdr_info *library);

/* Of the calling thread. A signal handler may ask. */
bool python_knows_thread(void);
bool python_thread_has_gil(void);

/* Waits for the GIL, and reseeds the copies of OpenSSL that are built into Python's modules. Unless
 * `seed` is 0, it also mixes that into the global generators of `random` and NumPy. */
void python_reseed(uint64_t seed);
