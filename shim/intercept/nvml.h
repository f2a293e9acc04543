/* Lets a dump close NVML, and opens it again for the next call. */
#pragma once

/* Stands in for NVML's functions, unless that is done. Call it once NVML is loaded. */
void nvml_intercept(void);
