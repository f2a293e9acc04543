project('gpusnap', 'c',
  version: '0.2.0',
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

if host_machine.system() != 'linux' or host_machine.cpu_family() != 'x86_64'
  error('gpusnap needs Linux on x86-64')
endif
if not cc.has_function('posix_spawn_file_actions_addclosefrom_np')
  error('gpusnap needs glibc 2.34 or later')
endif

# Everything is built in, so that an installed tree needs only glibc and the NVIDIA driver.
xxhash = dependency('libxxhash', static: true, required: false)
lz4 = dependency('liblz4', static: true, required: false)
zstd = dependency('libzstd', static: true, required: false)
jansson = dependency('jansson', static: true, required: false)
utf8proc = dependency('libutf8proc', static: true, required: false)
libmd = dependency('libmd', static: true, required: false)
yaml = dependency('yaml-0.1', static: true, required: false)
missing = []
foreach package, found : {
  'pkg-config': find_program('pkg-config', 'pkgconf', required: false).found(),
  'libxxhash-dev': xxhash.found(),
  'liblz4-dev': lz4.found(),
  'libzstd-dev': zstd.found(),
  'libjansson-dev': jansson.found(),
  'libutf8proc-dev': utf8proc.found(),
  'libmd-dev': libmd.found(),
  'libyaml-dev': yaml.found(),
  'uthash-dev': cc.check_header('uthash.h'),
}
  missing += found ? [] : package
endforeach
if missing.length() > 0
  error('system packages are missing. Install these, or your distribution\'s likes of them:\n' +
        '    sudo apt-get install ' + ' '.join(missing))
endif

if get_option('toolkit') == ''
  nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: false)
  if not nvcc.found()
    error('there is no nvcc. Name a CUDA 13 toolkit with -Dtoolkit=FOLDER, or install with pip, ' +
          'which fetches one')
  endif
else
  nvcc = find_program(get_option('toolkit') / 'bin/nvcc')
endif
fs = import('fs')
toolkit = fs.parent(run_command('realpath', nvcc.full_path(), check: true).stdout().strip()) / '..'

# cuda.h decides which calls the library knows, so it should be the newest. nvcc keeps to its own
# headers and runtime, since what it builds must suit the machine's driver.
cuda_include = get_option('header_folder')
if cuda_include == ''
  fetched = meson.project_source_root() / '.tools/header/nvidia/cu13/include'
  cuda_include = fs.is_dir(fetched) ? fetched : toolkit / 'include'
endif
cuda_include = meson.project_source_root() / cuda_include
cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])
has_newest_header = cc.has_header_symbol('cuda.h', 'cuFabricCpyBatchAsync', dependencies: cuda_headers)
if not has_newest_header
  warning('cuda.h is older than 13.5, so the library will not know the newest calls. Run this, ' +
          'and configure again:\n    pip install -r tools/requirements/header.txt -t .tools/header')
endif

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
subdir('tools/manual')
subdir('tools/packaging')
if get_option('tests')
  subdir('tests')
  subdir('benchmarks')
endif
