# tools/fuzz builds the program, which takes clang. This only has the targets checked like all code.
static_library('fuzz', 'agent.c', 'index.c', 'main.c', 'messages.c', 'stored.c',
  dependencies: [store, jansson])
