/* A network card or a drive can be given device memory without any CUDA call, and would go on using
 * the old pages after a resume. All that shows is the open device. */
#pragma once

#include "shim/engine/preflight.h"

/* Also tells multi_host.h of each socket, so it comes first. */
void dma_devices_describe(struct preflight *preflight);
