/* `snapctl run --single-host`. No engine can carry multicast, fabric handles or an open InfiniBand
 * device, and a job on one host can do without them. The library hides the first two.
 * This follows the sources of NCCL 2.30, PyTorch, vLLM 0.26 and FlashInfer 0.7, and has not run on
 * such hardware. */
#pragma once

/* Keeps NCCL off network cards, in the programs that start from here. Warns of each setting of the
 * user's that goes against that, and leaves it. */
int single_host_set_variables(void);

/* Warns that the flag may be needed, if this host has any of the three. */
void single_host_advise(void);
