#include "common/base/failure.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_text[FAILURE_TEXT_MAX];

void failure_set(const char *format, ...) {
    char text[FAILURE_TEXT_MAX]; /* the arguments may point into last_text */
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(last_text, text, strlen(text) + 1);
}

int failure_set_errno(int error, const char *format, ...) {
    char text[FAILURE_TEXT_MAX], buffer[128];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    failure_set("%s: %s", text, strerror_r(error, buffer, sizeof buffer));
    return error == ENOSPC || error == EDQUOT || error == ENOMEM || error == EMFILE ||
           error == ENFILE || error == EFBIG || error == EAGAIN || error == ETIMEDOUT;
}

const char *failure_text(void) {
    return last_text;
}
