# The same driver, but from before cuGetProcAddress_v2.
old_simulated_driver = shared_library('cuda',
  kwargs: simulated_library,
  version: '525.0.1',
  link_args: [simulated_link_args, '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map')
