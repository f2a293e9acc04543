/* OBSTACLE(name, what it rules out, whether it ends with its context, what it is, the way round
 * it). docs/coverage.md is made from this too, and tests/e2e/test_remedies.py tries each way. */
OBSTACLE(MANAGED, BARS_ENDING, true, "managed memory", "free it, or use cudaMalloc")
OBSTACLE(MANAGED_VARIABLE, BARS_ALL_BUT_MEMORY, false, "a managed variable", "")
OBSTACLE(POOL_BLOCK, BARS_ALL_BUT_MEMORY, false,
         "memory from a pool that is exportable, capped or on the host", "free it")
OBSTACLE(VMM_HANDLE, BARS_ALL_BUT_MEMORY, false,
         "VMM memory that is compressed, on the host or for a fabric", "release it")
OBSTACLE(VMM_MAPPING, BARS_ALL_BUT_MEMORY, false, "mappings of VMM memory that is not saved",
         "unmap them")
OBSTACLE(EXPORTED, BARS_ALL_BUT_MEMORY, false, "VMM memory that it has exported",
         "unmap and release it; for NCCL, set NCCL_CUMEM_ENABLE=0")
OBSTACLE(ARRAY, BARS_REPLAY, true, "CUDA arrays", "destroy them")
OBSTACLE(MIPMAP, BARS_REPLAY, true, "mipmapped arrays", "destroy them")
OBSTACLE(IMPORTED, BARS_ALL_BUT_MEMORY, true,
         "memory of another API, or of a process without gpusnap", "close it")
OBSTACLE(OUTSIDE_ARENA, BARS_SAVING, true, "memory outside the arena",
         "set GPUSNAP_ARENA=ADDRESS,SIZE to a range that is free and large enough")
OBSTACLE(GRAPH_MEMORY, BARS_SAVING, false, "memory that a graph allocates",
         "allocate before the graph is captured or built")
OBSTACLE(GREEN, BARS_ALL_BUT_MEMORY, false, "a green context", "")
OBSTACLE(UNSAVED_CALL, BARS_ALL, false, "a call that may bring memory that cannot be saved", "")
OBSTACLE(NO_MEMORY, BARS_ALL, false, "an object that there was no host memory to log", "")
OBSTACLE(UNSEEN_OBJECT, BARS_SAVING, false, "an object that is not in the log", "")
OBSTACLE(SHARED_BY_DRIVER, BARS_ALL_BUT_MEMORY, false,
         "an object that the driver shares with another process",
         "preload gpusnap in both, and share by cudaIpcGetMemHandle")
OBSTACLE(SHARED, BARS_ENGINES, false, "an object that a device or another API may be using",
         "for NCCL, set NCCL_NVLS_ENABLE=0")
OBSTACLE(POOL, BARS_ENDING, false, "a pool that is exportable, capped or on the host", "destroy it")
OBSTACLE(TEXTURE, BARS_REPLAY, true, "texture objects", "destroy them")
OBSTACLE(SURFACE, BARS_REPLAY, true, "surface objects", "destroy them")
OBSTACLE(LINKER, BARS_REPLAY, true, "an open linker", "destroy it")
OBSTACLE(UNLOGGED_CALL, BARS_REPLAY, false, "a call whose effect is not logged", "")
OBSTACLE(NEWER_CALL, BARS_REPLAY, false, "a call that is newer than this gpusnap",
         "upgrade gpusnap")
OBSTACLE(PRIVATE_CALL, BARS_ENDING, false,
         "state made through the driver's private interface, as by a profiler, a video or JPEG "
         "decoder, or OptiX",
         "")
OBSTACLE(UNWRAPPED, BARS_ENGINES, false, "driver functions that cannot be intercepted", "")
