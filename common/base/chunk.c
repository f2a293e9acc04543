#include "common/base/chunk.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

/* Hashes, pack tables and snapshot fields are stored as they lie in memory. */
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the store's formats are little-endian");

struct hash hash_of(const void *data, size_t size) {
    XXH128_hash_t hash = XXH3_128bits(data, size);
    return (struct hash){hash.low64, hash.high64};
}
