install_data('../get-criu', install_dir: share / 'gpusnap', install_mode: 'rwxr-xr-x')
install_data('../requirements/criu.txt', install_dir: share / 'gpusnap/requirements')
install_data('NOTICES', install_dir: share / 'gpusnap')
install_data('../../deploy/systemd/gpusnap-agent.service', install_dir: lib / 'systemd/system')

# Where the snapctl of a build tree finds it.
custom_target(
  output: 'get-criu',
  command: ['ln', '-sf', meson.project_source_root() / 'tools/get-criu', '@OUTPUT@'],
  build_by_default: true)
