command_table = custom_target(
  output: 'table.json',
  command: executable('print-table', 'print_table.c', dependencies: snapctl_parts),
  capture: true)

custom_target(
  output: ['snapctl.1', 'snapctl', '_snapctl'],
  input: ['make_manual.py', command_table, 'snapctl.1.in', 'snapctl.bash', 'snapctl.zsh'],
  command: [python, '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: [mandir / 'man1', share / 'bash-completion/completions', share / 'zsh/site-functions'])
