remote_sources = files()
