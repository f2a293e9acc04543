test('core',
  executable('test-core', 'test_extents.c', 'test_handle_map.c', 'test_log.c', extents_source,
             handle_map_source, dependencies: [object_log, criterion]),
  suite: 'unit')
