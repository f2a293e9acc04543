/* CRIU's image folder, into the store and out again. Pages are stored by virtual address, so that a
 * later dump shares those that have not changed.
 *
 * The metadata's "image" has "files", each with a "name" and its "content", and "memories". A
 * memory has its pagemap's "name", "pid" and "map", its pages file's "bytes", and "windows": a
 * chunk for each aligned 64 KiB of addresses that has a page. Shared memory may have a "mapping",
 * with the "pid" and "address" through which a restore fills it. A memfd that is sealed against
 * writes, or also mapped privately, has none, and CRIU fills it. In an agent's dump, each file and
 * memory has a "seal". */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"

/* Stores each .img file of the folder, on many threads, and adds the metadata's "image". The
 * mappings are from shared_pages_note(). */
int criu_image_save(int folder, const json_t *mappings, struct store_writer *writer,
                    json_t *metadata);

/* The bytes that a folder needs to hold it all. */
uint64_t criu_image_bytes(const json_t *section);

/* Writes it into an empty folder, verified. With `lazy`, the pages that `criu restore --lazy-pages`
 * does not read are left as holes, and linked shared memory is left empty, for the page server. */
int criu_image_unpack(struct snapshot *snapshot, const json_t *section, int folder, bool lazy);

/* Stands in for CRIU's lazy-pages daemon, but is not lazy: it writes all of each process's pages at
 * once, verified and on many threads, and then lets go of the process. */
struct lazy_pages;

/* Whether this kernel lets it work. */
bool lazy_pages_is_possible(void);

/* Listens in CRIU's work folder, on a thread of its own. The arguments must outlive it. */
int lazy_pages_start(struct snapshot *snapshot, const json_t *section, int work_folder,
                     struct lazy_pages **ret_server);

/* Waits until every page of every process is in place. No process may run before this succeeds.
 * Call it from CRIU's post-restore hook. A server that fails lets go, so CRIU does not hang. */
int lazy_pages_finish(struct lazy_pages *server);

/* Stops it, if it is still at work. CRIU's restore fails if this comes before its end. */
void lazy_pages_free(struct lazy_pages **server);
