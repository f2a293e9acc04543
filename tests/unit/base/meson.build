test('base',
  executable('test-base', 'made_up.c', 'test_host.c', 'test_numa.c', dependencies: [base, criterion]),
  suite: 'unit')
