test('snapctl', executable('test-snapctl',
    'scratch.c', 'test_arguments.c', 'test_compatibility.c', 'test_memory_chart.c', 'test_operation.c', 'test_print.c',
    'test_image_credentials.c',
    'test_io_path.c', 'test_settings.c', 'test_snapshot.c', 'test_trace.c',
    'test_lent_packs.c', 'test_restore_queue.c',
    link_args: '-Wl,--no-gc-sections', # nothing refers to Criterion's tests
    dependencies: [snapctl_parts, criterion]),
  suite: 'unit')
