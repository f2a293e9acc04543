nvcc = [files('../tools/scripts/nvcc-once'), nvcc]

# For loops over a caller's bytes that share nothing, and are many times slower when watched.
unwatched = get_option('b_sanitize') == 'thread' ? ['-fno-sanitize=thread'] : []

fatbin_command = [nvcc, '-fatbin', '-std=c++17', '--no-compress', '-Werror=all-warnings',
                  '-gencode=arch=compute_75,code=compute_75']
foreach sm : ['75', '80', '86', '89', '90', '100', '110', '120']
  fatbin_command += '-gencode=arch=compute_@0@,code=sm_@0@'.format(sm)
endforeach

subdir('base')
subdir('codec')
subdir('store')
subdir('module')
subdir('object_log')
subdir('gpu')
subdir('settings')
subdir('protocol')
subdir('pool')
