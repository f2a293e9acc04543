/* The NVIDIA driver, loaded on demand, since most commands must work without one. */
#pragma once

#include "common/gpu/driver.h"

/* Loads it. Its calls never pass through the library, even if that is preloaded into snapctl. */
int driver_open(void);

/* Loads it, and calls cuInit. */
int driver_start(void);

/* The CUDA version of the loaded driver, such as 13000, or 0. */
int driver_version(void);

/* Refuses if the loaded driver cannot restore a checkpoint onto other GPUs. */
int driver_check_moves(void);
