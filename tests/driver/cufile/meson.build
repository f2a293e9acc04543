shared_library('cufile', 'cufile.c', soversion: '0', link_with: simulated_driver,
  dependencies: [base, cuda_headers])
