/* What it takes to move a snapshot between stores by way of something that is not one. */
#pragma once

#include "common/store/manifest.h"
#include "common/store/writer.h"

/* Writes a snapshot file that names no packs, with the lineage and the seal of `source`. A store
 * that is open for reading can list it. */
int snapshot_info_write(const struct snapshot_info *info, const struct manifest *source, int fd);

/* As store_writer_need(), for blobs of one chunk of any size. The caller checks the space. */
int store_writer_need_chunks(struct store_writer *writer, const struct blob *chunks, size_t count,
                             bool *ret_missing);

/* After that, opens the snapshot to be, with the packs that the writer relies on. */
int store_writer_preview(const struct store_writer *writer, const struct snapshot_info *info,
                         struct chunk_supplier supplier, struct snapshot **ret_snapshot);

/* Whether these stored bytes are that chunk: 1, 0 or a failure. */
int packed_is_chunk(const struct packed *packed, const struct blob *chunk);

/* As store_writer_publish(), but keeps the id and the time in `info`. Refuses an id that is listed;
 * the caller keeps others from importing the same one meanwhile. */
int store_writer_import(struct store_writer *writer, struct snapshot_info *info);
