/* BLOCKER(name, what it rules out, whether it ends with its context, what it is, the way round it).
 * docs/reference/coverage.md is made from this too, and tests/e2e/suspend/test_remedies.py tries
 * each way. */
BLOCKER(MANAGED, BLOCKS_ENDING, true, "managed memory", "free it, or use cudaMalloc")
BLOCKER(MANAGED_VARIABLE, BLOCKS_ALL_BUT_MEMORY, false, "a managed variable", "")
BLOCKER(POOL_BLOCK, BLOCKS_ALL_BUT_MEMORY, false, "memory from a pool that is not saved", "free it")
BLOCKER(VMM_HANDLE, BLOCKS_ALL_BUT_MEMORY, false,
        "VMM memory that is compressed, multicast, or shared by the driver",
        "release it; for multicast or a fabric, start it with `snapctl run --single-host`")
BLOCKER(VMM_MAPPING, BLOCKS_ALL_BUT_MEMORY, false, "mappings of VMM memory that is not saved",
        "unmap them")
BLOCKER(EXPORTED, BLOCKS_ALL_BUT_MEMORY, false,
        "VMM memory that it has exported to a fabric, or under GPUSNAP_DRIVER_EXPORTS",
        "unmap and release it; for a fabric, start it with `snapctl run --single-host`")
BLOCKER(ARRAY, BLOCKS_REPLAY, true, "CUDA arrays", "destroy them")
BLOCKER(MIPMAP, BLOCKS_REPLAY, true, "mipmapped arrays", "destroy them")
BLOCKER(IMPORTED, BLOCKS_ALL_BUT_MEMORY, true,
        "memory of another API, or of a process without gpusnap", "close it")
BLOCKER(OUTSIDE_ARENA, BLOCKS_SAVING, true, "memory outside the arena",
        "set GPUSNAP_ARENA=ADDRESS,SIZE to a range that is free and large enough")
BLOCKER(GRAPH_MEMORY, BLOCKS_SAVING, false, "memory that a graph allocates",
        "allocate before the graph is captured or built")
BLOCKER(GREEN, BLOCKS_ALL_BUT_MEMORY, false, "a green context", "")
BLOCKER(UNSAVED_CALL, BLOCKS_ALL, false, "a call that may bring memory that cannot be saved", "")
BLOCKER(NO_MEMORY, BLOCKS_ALL, false, "an object that there was no host memory to log", "")
BLOCKER(UNSEEN_OBJECT, BLOCKS_SAVING, false, "an object that is not in the log", "")
BLOCKER(SHARED_BY_DRIVER, BLOCKS_ALL_BUT_MEMORY, false,
        "an object that the driver shares with another process", "preload gpusnap in both")
BLOCKER(SHARED, BLOCKS_ENGINES, false, "an object that a device or another API may be using",
        "for multicast, start it with `snapctl run --single-host`")
BLOCKER(POOL, BLOCKS_ENDING, false, "a pool that is on the host, managed, or shared by the driver",
        "destroy it")
BLOCKER(TEXTURE, BLOCKS_REPLAY, true, "texture objects", "destroy them")
BLOCKER(SURFACE, BLOCKS_REPLAY, true, "surface objects", "destroy them")
BLOCKER(LINKER, BLOCKS_REPLAY, true, "an open linker", "destroy it")
BLOCKER(UNLOGGED_CALL, BLOCKS_REPLAY, false, "a call whose effect is not logged", "")
BLOCKER(NEWER_CALL, BLOCKS_REPLAY, false, "a call that is newer than this gpusnap",
        "upgrade gpusnap")
BLOCKER(PRIVATE_CALL, BLOCKS_ENDING, false,
        "state made through the driver's private interface, as by a profiler, a video or JPEG "
        "decoder, or OptiX",
        "")
BLOCKER(UNWRAPPED, BLOCKS_ENGINES, false, "driver functions that cannot be intercepted", "")
