# The test kernels in each format that the driver loads. Fatbins carry PTX too, for other GPUs.
kernels_source = files('../kernels.cu')
cubin_and_ptx = ['-fatbin', '-gencode=arch=compute_90,code=sm_90',
                 '-gencode=arch=compute_75,code=compute_75']
compress_all = ['-Xfatbin=-compress-all']

kernel_images = []
foreach recipe : [
  ['kernels.ptx', kernels_source, ['-ptx', '-arch=compute_75']],
  ['kernels.cubin', kernels_source, ['-cubin', '-arch=sm_90']],
  ['kernels.fatbin', kernels_source, [cubin_and_ptx, '--no-compress']],
  ['kernels-lz4.fatbin', kernels_source, [cubin_and_ptx, compress_all, '--compress-mode=speed']],
  ['kernels-zstd.fatbin', kernels_source, [cubin_and_ptx, compress_all, '--compress-mode=size']],
  ['heap.fatbin', files('heap.cu'), cubin_and_ptx],
]
  kernel_images += custom_target(recipe[0],
    input: recipe[1],
    output: recipe[0],
    depend_files: files('../kernels.h'),
    command: [nvcc, recipe[2], '-o', '@OUTPUT@', '@INPUT@'],
    build_by_default: true)
endforeach
kernel_images_folder = meson.current_build_dir()
