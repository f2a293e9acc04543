codec = declare_dependency(
  link_with: static_library('codec', 'codec.c', 'floats.c', c_args: unwatched,
                            dependencies: [base, lz4, zstd]),
  dependencies: [base, lz4, zstd])
