settings = declare_dependency(
  link_with: static_library('settings',
    'paths.c', 'string_span.c', 'parse_values.c', 'signal_names.c',
    dependencies: base),
  dependencies: store)
