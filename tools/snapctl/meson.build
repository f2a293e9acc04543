# All but main() is a library, which the unit tests link too.
snapctl_needs = [control, log, jansson, dl, cuda_headers]
snapctl_parts = declare_dependency(
  link_with: static_library('snapctl',
    'cli/arguments.c', 'cli/commands.c', 'cli/options.c',
    'commands/cat.c', 'commands/diff.c', 'commands/doctor.c', 'commands/help.c',
    'commands/list.c', 'commands/log.c', 'commands/ps.c', 'commands/restore.c',
    'commands/resume.c', 'commands/run.c', 'commands/show.c', 'commands/snapshot.c',
    'commands/status.c', 'commands/suspend.c', 'commands/verify.c',
    'host/checkup.c', 'host/checkup_gpu.c', 'host/driver.c', 'host/launch.c', 'host/rehearsal.c',
    'live/job.c', 'live/operation.c', 'live/process.c', 'live/report.c',
    'print/output.c', 'print/progress.c', 'print/table.c', 'print/text.c',
    'stored/compare.c', 'stored/describe.c', 'stored/scrub.c', 'stored/stored.c',
    'stored/symbols.c', 'stored/trace.c',
    c_args: '-DINSTALLED_LIBDIR="@0@"'.format(get_option('libdir')),
    dependencies: snapctl_needs),
  dependencies: snapctl_needs)

snapctl = executable('snapctl', 'main.c', dependencies: snapctl_parts, install: true)
