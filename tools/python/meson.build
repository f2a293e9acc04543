# Not in one Python's own folder: it suits any, and the prefix can be moved.
install_data('gpusnap/__init__.py', 'gpusnap/_arrays.py', 'gpusnap/py.typed',
             install_dir: get_option('datadir') / 'gpusnap/python/gpusnap')
