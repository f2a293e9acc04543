executable('launch', 'launch.c', dependencies: [base, cuda_headers, dl])
