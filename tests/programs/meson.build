subdir('images')

# Named by path, so that meson adds no rpath: LD_LIBRARY_PATH alone chooses the driver.
with_driver = {'link_args': simulated_driver.full_path(), 'link_depends': simulated_driver}

harness_sources = files('harness/actor.c', 'harness/dialogue.c', 'harness/gpu.c',
                        'harness/pointer.c', 'harness/workload.c')
program_dependencies = [base, cuda_headers, dl]
harness = static_library('harness', harness_sources, dependencies: program_dependencies)

foreach name : [
  'arrays', 'attributes', 'buffers', 'busy_threads', 'capture', 'churn', 'context_storage', 'contexts',
  'edge_statuses', 'events', 'filler', 'forker', 'free_in_use', 'global_addresses', 'heir',
  'host_memory', 'image_loads', 'libraries', 'many_graphs', 'master', 'own_handler', 'per_thread_streams',
  'late_use', 'library_tables', 'pinned_blocks', 'pitched', 'pointer_attributes', 'poller', 'queries', 'rank', 'small_blocks', 'spinner',
  'ipc', 'managed', 'own_vmm', 'pools', 'host_vmm', 'streams', 'two_gpus', 'unsupported',
  'user_objects', 'weights',
]
  executable(name, name + '.c', link_with: harness, dependencies: program_dependencies,
             kwargs: with_driver)
endforeach

executable('differential', 'differential/basics.c', 'differential/graphs.c', 'differential/main.c',
           'differential/pools.c', link_with: harness, dependencies: program_dependencies,
           kwargs: with_driver)
executable('graphs', 'graphs/built.c', 'graphs/captured.c', 'graphs/describe.c',
           'graphs/main.c', 'graphs/obstacles.c', 'graphs/scene.c', 'graphs/updated.c',
           link_with: harness, dependencies: program_dependencies, kwargs: with_driver)
if has_newest_header
  foreach name, more : {'multicast': [], 'newest_calls': ['graphs/describe.c', 'graphs/scene.c']}
    executable(name, name + '.c', more, link_with: harness, dependencies: program_dependencies,
               kwargs: with_driver)
  endforeach
endif
executable('team', 'team.c', link_with: harness, dependencies: program_dependencies)

executable('chooser', 'chooser.c', link_with: [harness, shim], dependencies: program_dependencies,
           kwargs: with_driver)
executable('preempted', 'preempted.c', link_with: harness, dependencies: program_dependencies,
           kwargs: with_driver)

executable('hash_kernel', 'hash_kernel.c', dependencies: [gpu, xxhash])

# These find the driver at run time.
foreach name : ['lookups', 'proc_address']
  executable(name, name + '.c', link_with: harness, dependencies: program_dependencies)
endforeach

foreach name : ['namesake_back', 'namesake_front', 'next_wrapper']
  shared_library(name, 'plugins' / name + '.c', dependencies: dl)
endforeach

# They stand in for libc's functions, as a sanitizer does.
foreach name : ['criu_saboteur', 'disk_watcher', 'saboteur']
  shared_library(name, 'plugins' / name + '.c', dependencies: [dl, threads],
                 include_directories: '../..', override_options: ['b_sanitize=none'])
endforeach

shared_library('early_remover', 'plugins/early_remover.c', override_options: ['b_sanitize=none'])
shared_library('table_user', 'plugins/table_user.c', kwargs: with_driver)
shared_library('future_user', 'plugins/future_user.c', kwargs: with_driver)
shared_library('nvml_user', 'plugins/nvml_user.c', link_args: simulated_nvml.full_path(),
               link_depends: simulated_nvml)

shared_library('slow_starter', 'plugins/slow_starter.c', dependencies: cuda_headers,
               kwargs: with_driver)

early_user = shared_library('early_user', 'plugins/early_user.c', dependencies: [cuda_headers, dl],
                            kwargs: with_driver)
executable('early', 'early.c', link_with: [harness, early_user],
           dependencies: program_dependencies, kwargs: with_driver)

if get_option('b_sanitize') != 'thread'
  executable('buffers_asan', 'buffers.c', harness_sources, dependencies: program_dependencies,
             c_args: '-fsanitize=address', link_depends: simulated_driver,
             link_args: ['-fsanitize=address', simulated_driver.full_path()])
endif

custom_target('static_runtime',
  input: 'static_runtime.cu',
  output: 'static_runtime',
  command: [nvcc, '-gencode=arch=compute_90,code=sm_90', '-gencode=arch=compute_75,code=compute_75',
            '--cudart=static', '--cudadevrt=none', '-L' + toolkit / 'lib',
            '-o', '@OUTPUT@', '@INPUT@'],
  build_by_default: true)
