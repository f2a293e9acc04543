/* The NVIDIA driver, loaded on demand, since most commands must work without one. */
#pragma once

#include "common/gpu/driver.h"

/* Loads it. Its calls never pass through the library, even if that is preloaded into snapctl. */
int driver_open(void);

/* Loads it, and calls cuInit. */
int driver_start(void);
