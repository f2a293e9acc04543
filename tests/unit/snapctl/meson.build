test('snapctl', executable('test-snapctl',
    'scratch.c', 'test_arguments.c', 'test_fit.c', 'test_map.c', 'test_operation.c', 'test_print.c',
    'test_route.c', 'test_settings.c', 'test_stored.c', 'test_trace.c',
    'test_turn.c',
    link_args: '-Wl,--no-gc-sections', # nothing refers to Criterion's tests
    dependencies: [snapctl_parts, criterion]),
  suite: 'unit')
