driver_entries = custom_target(
  output: 'driver_entries.h',
  input: ['list_entries.py', cuda_include / 'cuda.h'],
  command: [python, '@INPUT0@', '@OUTPUT@', '@INPUT1@', cc.cmd_array()])

kernels_image = custom_target(
  output: 'kernels.fatbin',
  input: 'kernels.cu',
  depend_files: ['kernel_arguments.h', '../codec/floats.cu', '../codec/floats.h', '../codec/floats_format.h'],
  command: [fatbin_command, '--threads=2', '-I@SOURCE_ROOT@', '@INPUT@', '-o', '@OUTPUT@'])

kernels_image_header = custom_target(
  output: 'kernels_image.h',
  input: kernels_image,
  capture: true,
  command: [name_embedded, '#define KERNELS_IMAGE "@INPUT@"', '@INPUT@'])

gpu_headers = declare_dependency(
  sources: driver_entries,
  include_directories: include_directories('.'),
  dependencies: [store, cuda_headers, dl])
gpu = declare_dependency(
  link_with: static_library('gpu', 'chunk_list.c', 'driver.c', 'load.c', 'mapped_load.c', 'pipeline.c',
                            'ram_tier.c', 'workspace.c', kernels_image_header, dependencies: gpu_headers),
  dependencies: gpu_headers)
