subdir('programs')
subdir('driver')

criterion = dependency('criterion', required: get_option('unit_tests'))
if criterion.found()
  subdir('unit')
endif
