/* For graphs' event nodes. Neither function waits. */
#pragma once

#include "tests/driver/queue.h"

struct event;

void event_queue_record(struct event *event, struct queue *queue);
void event_queue_wait(const struct event *event, struct queue *queue);
