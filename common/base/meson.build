base = declare_dependency(
  link_with: static_library('base', 'failure.c', 'host.c', 'huge.c', 'libraries.c', 'numa.c',
                            'util.c', include_directories: root),
  include_directories: root,
  dependencies: threads)
