# faults.c stands between the store and these calls.
wrapped = []
foreach name : ['pwrite64', 'fsync', 'fstatvfs64']
  wrapped += '-Wl,--wrap=' + name
endforeach

test('store',
  executable('test-store',
    'faults.c', 'fixture.c', 'test_blobs.c', 'test_collect.c', 'test_damage.c', 'test_disk.c',
    'test_folder.c', 'test_format.c', 'test_model.c',
    dependencies: [store, criterion], link_args: wrapped),
  suite: 'unit', timeout: 300)
