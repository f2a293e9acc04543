log = declare_dependency(
  link_with: static_library('log', 'log.c', dependencies: base),
  dependencies: store)
