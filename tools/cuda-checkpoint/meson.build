# Not in bin, where it would hide NVIDIA's program from those who did not ask for this one.
executable('cuda-checkpoint',
  'launch_job.c', 'main.c', 'options.c', 'driver_backend.c', 'library_backend.c',
  dependencies: snapctl_parts,
  install: true,
  install_dir: get_option('libexecdir') / 'gpusnap')
