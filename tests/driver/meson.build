simulated_sources = files(
  'array.c', 'backing.c', 'batch.c', 'capacity.c', 'capture.c', 'checkpoint.c', 'context.c',
  'context_settings.c', 'copy.c', 'core.c', 'device.c', 'event.c', 'export_tables.c', 'frontier.c',
  'function.c', 'gpus.c', 'graph.c', 'graph_add.c', 'graph_attributes.c', 'graph_edges.c',
  'graph_exec.c', 'graph_nodes.c', 'graph_params.c', 'graph_update.c', 'host_memory.c',
  'ipc_event.c', 'ipc_memory.c', 'launch.c', 'library.c', 'lookup.c', 'managed.c', 'memory.c',
  'memset.c', 'module.c', 'node.c', 'object.c', 'operation.c', 'ordered_memory.c', 'parcel.c',
  'pointer.c', 'pool.c', 'pool_settings.c', 'program.c', 'program_cubin.c', 'program_ptx.c',
  'queue.c', 'region.c', 'remote.c', 'setting.c', 'stream.c', 'ticket.c', 'token.c', 'twins.c',
  'user_object.c', 'vmm.c')
if has_newest_header
  simulated_sources += files('newest.c')
endif

simulated_generated = custom_target('simulated-entry-points',
  input: ['generate.py', simulated_sources],
  output: ['forwarders.c', 'tables.c', 'old.map'],
  command: [python, files('generate.py'), cuda_include, '@OUTPUT@', simulated_sources])

simulated_dependencies = [base, codec, module, cuda_headers, xxhash]
simulated_objects = static_library('simulated', simulated_sources,
  simulated_generated[0], simulated_generated[1], dependencies: simulated_dependencies).extract_all_objects(recursive: false)

# -Bsymbolic keeps its calls and tables to itself under LD_PRELOAD; its threads outlive dlclose.
simulated_link_args = ['-Wl,-Bsymbolic', '-Wl,-z,nodelete']
simulated_library = {'objects': simulated_objects, 'dependencies': simulated_dependencies,
                     'soversion': '1'}
simulated_driver = shared_library('cuda', kwargs: simulated_library, link_args: simulated_link_args,
  version: '580.0.1')

subdir('cufile')
subdir('next')
subdir('nvml')
subdir('old')
