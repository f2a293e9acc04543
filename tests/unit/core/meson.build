test('core',
  executable('test-core', 'test_free_ranges.c', 'test_handle_map.c', 'test_object_log.c',
             'test_steps.c', free_ranges_source, handle_map_source,
             dependencies: [object_log, protocol, criterion]),
  suite: 'unit')
