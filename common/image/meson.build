image = declare_dependency(
  link_with: static_library('image',
    'cubin.c', 'cubin_symbols.c', 'fatbin.c', 'image.c', 'ptx_symbols.c', 'ptx_tokens.c',
    'source.c', 'symbols.c',
    dependencies: [base, lz4, zstd]),
  dependencies: [base, lz4, zstd])
