test('simulated-driver',
  executable('test-driver', 'fixture.c', 'test_checkpoint.c', 'test_graphs.c', 'test_ipc.c',
    'test_memory.c', 'test_objects.c', 'test_placement.c', 'test_pools.c', 'test_work.c',
    link_with: simulated_driver,
    link_args: '-Wl,--no-gc-sections', # nothing refers to Criterion's tests
    dependencies: [base, cuda_headers, criterion]),
  workdir: kernel_images_folder,
  depends: kernel_images,
  suite: 'unit')
