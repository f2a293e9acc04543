simulated_nvml = shared_library('nvidia-ml', 'nvml.c', '../node.c', soversion: '1',
  link_with: simulated_driver,
  dependencies: [base, cuda_headers])
