python_files = files('gpusnap/__init__.py', 'gpusnap/_arrays.py', 'gpusnap/py.typed')

if get_option('wheel')
  import('python').find_installation().install_sources(python_files, subdir: 'gpusnap')

  # pip unpacks datadir into the environment's prefix. There the library and snapctl find each
  # other as they do in any prefix.
  lib = get_option('datadir') / 'lib'
  custom_target(
    output: 'libgpusnap.so',
    input: shim,
    command: ['cp', '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: lib)
  install_data('../../shim/gpusnap.h', install_dir: get_option('datadir') / 'include')
  share = get_option('datadir') / 'share'
  mandir = share / 'man'
else
  # Not in one Python's own folder: it suits any, and the prefix can be moved.
  install_data(python_files, install_dir: get_option('datadir') / 'gpusnap/python/gpusnap')
  share = get_option('datadir')
  mandir = get_option('mandir')
  lib = 'lib'
endif
