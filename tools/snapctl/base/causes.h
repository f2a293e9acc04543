/* Gathers the failures of several checks into one, so that a user learns of them all at once. */
#pragma once

#include <stddef.h>

#include "common/base/failure.h"

/* Start from {0}. */
struct causes {
    int result;
    char text[FAILURE_TEXT_MAX - 200]; /* which leaves room for a remedy, and for context */
    size_t unlisted;
};

/* Keeps failure_text(), if the result is a failure. */
void causes_add(struct causes *causes, int result);

/* Fails with them all. Damage outweighs a refusal, and that outweighs a failure that may pass. */
int causes_result(const struct causes *causes);
