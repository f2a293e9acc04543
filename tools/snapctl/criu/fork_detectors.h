/* BoringSSL, AWS-LC and s2n keep a flag in a page that the kernel wipes in a fork, and reseed when
 * they find it cleared. CRIU would carry the flag into every copy. */
#pragma once

#include "tools/snapctl/criu/pagemap.h"
#include "tools/snapctl/criu/protobuf.h"

/* Clears them in a process's pages file. `mappings` is the content of its mm image. */
int fork_detectors_clear(struct span mappings, const struct page_map *map, int pages_fd);
