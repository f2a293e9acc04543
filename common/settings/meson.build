settings = declare_dependency(
  link_with: static_library('settings',
    'paths.c', 'scanner.c', 'settings.c', 'signal_names.c',
    dependencies: base),
  dependencies: base)
