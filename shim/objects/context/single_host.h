/* With GPUSNAP_SINGLE_HOST, the GPUs seem to have neither multicast nor fabric handles. NCCL,
 * PyTorch and FlashInfer then do as they would on a host without NVSwitch and IMEX. */
#pragma once

#include "common/gpu/driver.h"

/* PyTorch reads no attribute for this, but sees whether it can create such memory. */
bool single_host_refuses(const CUmemAllocationProp *properties);
