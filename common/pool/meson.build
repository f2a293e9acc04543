pool = declare_dependency(
  link_with: static_library('pool', 'eviction.c', 'idle_futex.c', 'member_table.c',
    dependencies: [gpu, protocol]),
  dependencies: [gpu, protocol])
