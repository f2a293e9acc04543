test('serve', executable('test-serve', 'test_address.c', 'test_prometheus.c', 'test_http_framing.c',
    'test_model_file.c', 'test_proxy.c',
    link_args: '-Wl,--no-gc-sections', # nothing refers to Criterion's tests
    dependencies: [snapctl_parts, criterion]),
  suite: 'unit')
