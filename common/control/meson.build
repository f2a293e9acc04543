control = declare_dependency(
  link_with: static_library('control', 'protocol.c', 'settings.c', dependencies: base),
  dependencies: base)
