protocol = declare_dependency(
  link_with: static_library('protocol',
    'lent_packs.c', 'protocol.c', 'step_runner.c',
    dependencies: base),
  dependencies: settings)
