codec_samples = files('unit/codec/samples.c')

subdir('driver')
subdir('programs')
subdir('gpu')
subdir('fuzz')

test('exports', python, suite: 'exports',
     args: [files('check_exports.py'), shim, files('exports.txt', '../shim/intercept/entry_points.txt')])

criterion = dependency('criterion', required: get_option('unit_tests'))
if criterion.found()
  # Nothing refers to the sections that list Criterion's tests, so the linker would drop them all.
  criterion = declare_dependency(dependencies: criterion, link_args: '-Wl,--no-gc-sections')
  subdir('unit')
endif
