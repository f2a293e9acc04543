codec = declare_dependency(
  link_with: static_library('codec', 'codec.c', 'floats.c', dependencies: [base, lz4, zstd]),
  dependencies: [base, lz4, zstd])
