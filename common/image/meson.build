image = declare_dependency(dependencies: base)
