base = declare_dependency(
  link_with: static_library('base',
    'chunk.c', 'failure.c', 'host_limits.c', 'huge_pages.c', 'loaded_libraries.c', 'numa.c', 'util.c',
    include_directories: root,
    dependencies: xxhash.partial_dependency(compile_args: true, includes: true)),
  include_directories: root,
  dependencies: threads)
