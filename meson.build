project('gpusnap', 'c',
  version: '0.1.0',
  meson_version: '>=1.0',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'warning_level=2', 'libdir=lib',
                    'b_lundef=false', 'pkgconfig.relocatable=true'])

cc = meson.get_compiler('c')
python = find_program('python3')

add_project_arguments('-D_GNU_SOURCE', '-DGPUSNAP_VERSION="@0@"'.format(meson.project_version()),
  '-fvisibility=hidden', '-ffunction-sections', '-fdata-sections',
  cc.get_supported_arguments('-Wshadow', '-Wformat=2', '-Wstrict-prototypes', '-Wmissing-prototypes',
                             '-Wundef', '-Wvla', '-Wwrite-strings'),
  language: 'c')
add_project_link_arguments('-Wl,--gc-sections', '-Wl,--exclude-libs,ALL', language: 'c')

if get_option('toolkit') == ''
  nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc')
else
  nvcc = find_program(get_option('toolkit') / 'bin/nvcc')
endif
cuda_include = import('fs').parent(run_command('realpath', nvcc.full_path(), check: true)
                                     .stdout().strip()) / '../include'
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])

# Everything is built in, so that an installed tree needs only glibc and the NVIDIA driver.
xxhash = dependency('libxxhash', static: true)
lz4 = dependency('liblz4', static: true)
zstd = dependency('libzstd', static: true)
jansson = dependency('jansson', static: true)
cc.check_header('uthash.h', required: true)
threads = dependency('threads')
dl = cc.find_library('dl')
root = include_directories('.')

# The compiler cannot see what .incbin reads, so each such path comes in a header that changes
# whenever the file does.
name_embedded = ['sh', '-c', 'echo "$0 /* $(cksum <"$1") */"']

subdir('common')
subdir('shim')
subdir('tools/snapctl')
subdir('tools/python')
subdir('tools/cuda-checkpoint')
subdir('tests')
subdir('benchmarks')
