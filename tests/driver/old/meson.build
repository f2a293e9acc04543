# The same driver, but without the newer entry points.
old_simulated_driver = shared_library('cuda',
  kwargs: simulated_library,
  version: '525.0.1',
  link_args: [simulated_link_args, '-Wl,--version-script=' + simulated_generated[2].full_path()],
  link_depends: simulated_generated[2])
