control = declare_dependency(
  link_with: static_library('control', 'paths.c', 'protocol.c', 'settings.c', 'signal_names.c',
                            'span.c', dependencies: base),
  dependencies: base)
