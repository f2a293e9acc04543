subdir('store')
subdir('image')
subdir('snapctl')
subdir('core')
