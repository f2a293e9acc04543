serve_sources = files()
