test('eviction',
  executable('test-eviction', 'test_eviction.c',
    objects: shim.extract_objects('arbiter/eviction.c', 'arbiter/member_table.c', 'core/idle_futex.c',
                                  'core/gate.c'),
    link_args: '-Wl,--wrap=realtime_ns,--wrap=monotonic_ns,--wrap=sleep_ns',
    dependencies: [gpu, criterion]),
  suite: 'unit')
