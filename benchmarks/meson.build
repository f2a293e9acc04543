executable('launch', 'launch.c', dependencies: [base, cuda_headers, dl], link_args: '-lm')
executable('codecs', 'codecs.c', dependencies: [codec, lz4, zstd])
executable('crowded_store', 'crowded_store.c', dependencies: store)
shared_library('heartbeat', 'heartbeat.c', dependencies: [base, cuda_headers, dl])
shared_library('without_io_uring', '../shim/intercept/libuv.c', dependencies: [base, dl])

measuring_image = custom_target(
  output: 'measuring.fatbin',
  input: 'kernels.cu',
  depend_files: 'kernels.h',
  command: [fatbin_command, '@INPUT@', '-o', '@OUTPUT@'])

measuring_image_header = custom_target(
  output: 'measuring_image.h',
  input: measuring_image,
  capture: true,
  command: [name_embedded, '#define MEASURING_IMAGE "@INPUT@"', '@INPUT@'])

measuring = static_library('measuring', 'device.c', measuring_image_header,
                           dependencies: [base, cuda_headers])
foreach name : ['limits', 'scale']
  executable(name, name + '.c', link_with: measuring, dependencies: [base, cuda_headers],
             kwargs: with_driver)
endforeach
