protocol = declare_dependency(
  link_with: static_library('protocol',
    'protocol.c', 'step_runner.c',
    dependencies: base),
  dependencies: settings)
