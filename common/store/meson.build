store = declare_dependency(
  link_with: static_library('store',
    'blob.c', 'census.c', 'chunk.c', 'collect.c', 'copy.c', 'exchange.c', 'files.c', 'find.c',
    'folder.c', 'heal.c', 'hints.c', 'index.c', 'ledger.c', 'manifest.c', 'pack.c', 'pack_writer.c',
    'publish.c', 'retention.c', 'runs.c', 'scout.c', 'snapshot.c', 'squeeze.c', 'stock.c',
    'writer.c',
    dependencies: [codec, xxhash.partial_dependency(compile_args: true, includes: true)]),
  dependencies: codec)
