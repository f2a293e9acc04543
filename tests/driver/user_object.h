/* User objects, which belong to no context, and the references that graphs hold to them. */
#pragma once

#include "tests/driver/queue.h"

struct user_hold;

void user_holds_copy(struct user_hold **to, const struct user_hold *from);
void user_holds_drop(struct user_hold **holds);

/* Keeps the objects alive until the work that the queue has now is done or dropped. */
void user_holds_keep_until_done(const struct user_hold *holds, struct queue *queue);
