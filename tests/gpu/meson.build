# They run only on a GPU, and so never under a sanitizer.
if get_option('b_sanitize') != 'none'
  subdir_done()
endif

foreach name : ['built_graph', 'dependent_launch', 'device_malloc', 'function_table',
                'graph_memory', 'green_context', 'host_functions', 'kept_addresses', 'pitched_memory',
                'textures']
  custom_target(name,
    input: 'programs' / name + '.cu',
    output: name,
    depend_files: 'programs/stepper.h',
    command: [nvcc, '-gencode=arch=compute_90,code=[sm_90,compute_90]',
              '-gencode=arch=compute_75,code=compute_75', '--cudart=static', '--cudadevrt=none',
              name == 'function_table' ? '-rdc=true' : [],
              '-L' + toolkit / 'lib', '-Xlinker=--strip-all', '-o', '@OUTPUT@', '@INPUT@'],
    build_by_default: true)
endforeach

if get_option('old_toolkit') != ''
  foreach name : ['built_graph', 'host_functions', 'pitched_memory']
    custom_target(name + '_cuda12',
      input: 'programs' / name + '.cu',
      output: name + '_cuda12',
      depend_files: 'programs/stepper.h',
      command: [get_option('old_toolkit') / 'bin/nvcc', '-arch=sm_90', '--cudart=static',
                '--cudadevrt=none', '-Xlinker=--strip-all', '-o', '@OUTPUT@', '@INPUT@'],
      build_by_default: true)
  endforeach
endif

executable('float_kernels', 'float_kernels.c', codec_samples, dependencies: [codec, gpu])
