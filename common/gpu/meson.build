driver_entries = custom_target(
  output: 'driver_entries.h',
  input: ['list_entries.py', cuda_include / 'cuda.h'],
  command: [python, '@INPUT0@', '@OUTPUT@', '@INPUT1@', cc.cmd_array()])

architectures = ['-gencode=arch=compute_75,code=compute_75']
foreach sm : ['75', '80', '86', '89', '90', '100', '110', '120']
  architectures += '-gencode=arch=compute_@0@,code=sm_@0@'.format(sm)
endforeach
kernels_image = custom_target(
  output: 'kernels.fatbin',
  input: 'kernels.cu',
  depend_files: 'kernels.h',
  command: [nvcc, '-fatbin', '-std=c++17', '--no-compress', '-Werror=all-warnings', architectures,
            '@INPUT@', '-o', '@OUTPUT@'])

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
  link_with: static_library('gpu', 'chunks.c', 'driver.c', 'pipeline.c', 'workspace.c',
                            kernels_image_header, dependencies: gpu_headers),
  dependencies: gpu_headers)
