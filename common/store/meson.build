store = declare_dependency(
  link_with: static_library('store',
    'blob.c', 'bulk_read.c', 'chunk_index.c', 'compress.c', 'dedup.c', 'dedup_check.c',
    'dedup_tidy.c', 'disk_index.c', 'disk_index_lookup.c', 'files.c', 'gc.c', 'import.c',
    'lineage.c', 'list.c', 'manifest.c', 'names.c', 'open.c', 'pack.c', 'pack_refs.c',
    'pack_writer.c', 'publish.c', 'reader.c', 'repack.c', 'repair.c', 'retention.c', 'tag.c',
    'usage.c', 'usage_check.c', 'writer.c', 'writer_copy.c', 'writer_reread.c',
    dependencies: [codec, utf8proc,
                   xxhash.partial_dependency(compile_args: true, includes: true)]),
  dependencies: codec)
