command_table = custom_target(
  output: 'table.json',
  command: executable('print-table', 'print_table.c', dependencies: snapctl_parts),
  capture: true)

custom_target(
  output: ['snapctl', '_snapctl'],
  input: ['make_completions.py', command_table, 'snapctl.bash', 'snapctl.zsh'],
  command: [python, '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: [share / 'bash-completion/completions', share / 'zsh/site-functions'])

manual = custom_target(
  output: ['commands.md', 'settings.md', 'snapctl.1'],
  input: ['make_manual.py', command_table, 'commands.md.in', 'settings.md.in', 'snapctl.1.in'],
  command: [python, '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: [false, false, mandir / 'man1'])

# Remakes the committed pages.
run_target('manual', command: ['cp', manual[0], manual[1], meson.project_source_root() / 'docs/reference'])
