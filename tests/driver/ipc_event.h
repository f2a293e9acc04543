/* The state of an event that processes share: which of its recordings are done. */
#pragma once

#include "tests/driver/queue.h"

struct ipc_event;

/* `pending` is the recording that the event has so far. */
CUresult ipc_event_export(struct context *context, struct mark pending,
                          struct ipc_event **ret_event);
CUresult ipc_event_open(CUipcEventHandle handle, struct ipc_event **ret_event);
void ipc_event_close(struct ipc_event *event);

/* Only the exporter has a handle to give. */
CUresult ipc_event_handle(const struct ipc_event *event, CUipcEventHandle *ret_handle);

/* Work for a queue: one makes a recording, and the other waits for the latest so far. */
struct work *ipc_event_record(struct ipc_event *event);
struct work *ipc_event_wait(struct ipc_event *event);

bool ipc_event_is_done(const struct ipc_event *event);

/* Waits for the latest recording, or until the context fails. */
void ipc_event_synchronise(struct ipc_event *event, struct context *context);
