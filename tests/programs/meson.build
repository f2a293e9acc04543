subdir('images')
