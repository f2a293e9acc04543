/* Answers polls for a suspended process. Making them wait would not do: a watchdog would be taken
 * for stuck, a request's first calls are polls too, and a poller may hold a lock that it needs.
 *
 * All queued work ended before it fell asleep, so the answers are known. Each function returns
 * false for a question that only the driver can judge, which then counts as a use. */
#pragma once

#include <stdbool.h>

#include "common/gpu/driver.h"

/* Notes what the answers need. The gate is closed, and does not wake on use yet. */
int polls_prepare(void);

bool answer_cuCtxGetCurrent(CUcontext *pctx);
bool answer_cuCtxGetDevice(CUdevice *device);
bool answer_cuCtxGetDevice_v2(CUdevice *device, CUcontext ctx);
bool answer_cuCtxSetCurrent(CUcontext ctx);
bool answer_cuDevicePrimaryCtxGetState(CUdevice dev, unsigned int *flags, int *active);
bool answer_cuEventQuery(CUevent hEvent);
bool answer_cuMemGetInfo_v2(size_t *free, size_t *total);
bool answer_cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus);
bool answer_cuStreamQuery(CUstream hStream);
