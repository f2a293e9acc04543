object_log = declare_dependency(
  link_with: static_library('object_log',
    'records.c',
    dependencies: base),
  dependencies: store)
