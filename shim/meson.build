generated = custom_target(
  output: ['wrappers.c', 'hooks.h', 'exports.map'],
  input: ['intercept/generate.py', 'intercept/entry_points.txt', driver_entries],
  command: [python, '@INPUT@', '@OUTPUT@'])

# These two stand alone, and have unit tests.
handle_map_source = files('objects/handle_map.c')
extents_source = files('objects/extents.c')

shim = shared_library('gpusnap',
  generated[0], generated[1], handle_map_source, extents_source,
  'control/lifetime.c',
  'control/options.c',
  'control/server.c',
  'control/trigger.c',
  'engine/globals.c',
  'engine/quiesce.c',
  'engine/regions.c',
  'engine/replay.c',
  'engine/restore.c',
  'engine/rollback.c',
  'engine/save.c',
  'engine/stale.c',
  'engine/survey.c',
  'engine/task.c',
  'intercept/export_tables.c',
  'intercept/gate.c',
  'intercept/lookup.c',
  'intercept/opaque.c',
  'intercept/parameters.c',
  'intercept/scratch.c',
  'intercept/structs.c',
  'intercept/trampolines.S',
  'objects/aliases.c',
  'objects/allocation.c',
  'objects/arena.c',
  'objects/context.c',
  'objects/context_stack.c',
  'objects/context_storage.c',
  'objects/event.c',
  'objects/file_backing.c',
  'objects/function.c',
  'objects/global.c',
  'objects/images.c',
  'objects/jit_options.c',
  'objects/kinds.c',
  'objects/module.c',
  'objects/object.c',
  'objects/obstacles.c',
  'objects/pinned.c',
  'objects/pointer.c',
  'objects/stream.c',
  'objects/stream_capture.c',
  dependencies: [gpu, log, image, control],
  link_args: ['-Wl,--version-script=' + generated[2].full_path(), '-Wl,-Bsymbolic',
              '-Wl,-z,now', '-Wl,-z,nodelete'],
  link_depends: generated[2],
  install: true)

install_headers('gpusnap.h')
import('pkgconfig').generate(
  name: 'gpusnap',
  description: 'Snapshots, suspends and resumes CUDA programs',
  libraries: ['-L${libdir}', '-lgpusnap'])
