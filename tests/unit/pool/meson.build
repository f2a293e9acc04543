test('eviction',
  executable('test-eviction', 'test_eviction.c',
    link_args: '-Wl,--wrap=realtime_ns,--wrap=monotonic_ns,--wrap=sleep_ns',
    dependencies: [pool, criterion]),
  suite: 'unit')
