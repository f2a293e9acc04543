test('core',
  executable('test-core', 'test_free_ranges.c', 'test_handle_map.c', 'test_object_log.c',
             'test_steps.c', free_ranges_source, handle_map_source,
             dependencies: [object_log, protocol, criterion]),
  suite: 'unit')

test('gate',
  executable('test-gate', 'test_gate.c',
    objects: shim.extract_objects('core/gate.c'),
    link_args: '-Wl,--wrap=pthread_cond_wait',
    dependencies: [gpu_headers, pool, criterion]),
  suite: 'unit')
