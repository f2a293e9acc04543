subdir('driver')
subdir('programs')

criterion = dependency('criterion', required: get_option('unit_tests'))
if criterion.found()
  subdir('unit')
endif
