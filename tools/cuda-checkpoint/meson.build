# Not in bin, where it would hide NVIDIA's program from those who did not ask for this one.
executable('cuda-checkpoint',
  'job.c', 'main.c', 'options.c', 'through_driver.c', 'through_library.c',
  dependencies: snapctl_parts,
  install: true,
  install_dir: get_option('libexecdir') / 'gpusnap')
