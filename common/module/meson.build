module = declare_dependency(
  link_with: static_library('module',
    'bounded_read.c', 'cubin.c', 'cubin_symbols.c', 'fatbin.c', 'image.c', 'ptx_symbols.c',
    'ptx_tokens.c', 'symbols.c',
    dependencies: [base, lz4, zstd]),
  dependencies: [base, lz4, zstd])
