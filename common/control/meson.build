control = declare_dependency(
  link_with: static_library('control', 'protocol.c', dependencies: base),
  dependencies: base)
