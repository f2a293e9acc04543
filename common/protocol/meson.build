protocol = declare_dependency(
  link_with: static_library('protocol',
    'protocol.c', 'steps.c',
    dependencies: base),
  dependencies: settings)
