# The same driver, but one patch release later.
shared_library('cuda', kwargs: simulated_library, link_args: simulated_link_args, version: '580.0.2')
