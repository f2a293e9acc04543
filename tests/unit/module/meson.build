linked = ['-rdc=true', '-dlink', '--cudadevrt=none', '-cubin']

image_samples = []
foreach name, options : {
  'whole-75.cubin': ['-cubin', '-arch=sm_75', '-DPOINTER_IN_DATA'],
  'whole-120.cubin': ['-cubin', '-arch=sm_120', '-DPOINTER_IN_DATA'],
  'whole.ptx': ['-ptx', '-DPOINTER_IN_DATA'],
  'unlinked.cubin': ['-cubin', '-arch=sm_90', '-rdc=true'],
  'linked-75.cubin': [linked, '-arch=sm_75'],
  'linked-90.cubin': [linked, '-arch=sm_90'],
  'pointer-in-data.cubin': [linked, '-arch=sm_90', '-DPOINTER_IN_DATA'],
  'nccl.cubin': [linked, '-arch=sm_90', '-DPOINTER_IN_DATA', '-DAS_NCCL'],
  'pointer-in-code.cubin': [linked, '-arch=sm_90', '-DPOINTER_IN_CODE'],
  'pointer-in-debug.ptx': ['-ptx', '-G', '-DPOINTER_IN_DATA'],
  'managed.cubin': ['-cubin', '-arch=sm_90', '-DMANAGED'],
}
  image_samples += custom_target(name, input: 'sample.cu', output: name,
    command: [nvcc, options, '-o', '@OUTPUT@', '@INPUT@'], build_by_default: true)
endforeach

test('module',
  executable('test-module', 'fixture.c', 'test_cubin.c', 'test_damage.c', 'test_fatbin.c',
    'test_ptx.c',
    link_args: '-Wl,--no-gc-sections', # nothing refers to Criterion's tests
    dependencies: [module, criterion]),
  workdir: meson.project_build_root() / 'tests',
  depends: [image_samples, kernel_images],
  suite: 'unit')
