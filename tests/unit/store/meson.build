# Nothing refers to the sections that list Criterion's tests, so the linker would drop them all.
store_test_link_args = ['-Wl,--no-gc-sections']

# faults.c stands between the store and these calls.
foreach name : ['pwrite64', 'pwritev64', 'fsync', 'fstatvfs64']
  store_test_link_args += '-Wl,--wrap=' + name
endforeach

test('store',
  executable('test-store',
    'faults.c', 'fixture.c', 'test_blobs.c', 'test_codecs.c', 'test_gc.c', 'test_damage.c', 'test_disk.c',
    'test_import.c', 'test_folder.c', 'test_format.c', 'test_disk_index.c', 'test_model.c',
    'test_retention.c',
    dependencies: [store, criterion], link_args: store_test_link_args),
  suite: 'unit', timeout: 300)
