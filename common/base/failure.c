#include "common/base/failure.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_text[FAILURE_TEXT_MAX];

__attribute__((format(printf, 1, 0))) static void keep(const char *format, va_list arguments) {
    char text[FAILURE_TEXT_MAX]; /* the arguments may point into last_text */
    (void)vsnprintf(text, sizeof text, format, arguments);
    memcpy(last_text, text, strlen(text) + 1);
}

void failure_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    keep(format, arguments);
    va_end(arguments);
}

int failure_set_errno(int error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    keep(format, arguments);
    va_end(arguments);

    char buffer[128];
    failure_set("%s: %s", last_text, strerror_r(error, buffer, sizeof buffer));
    return error == ENOSPC || error == EDQUOT || error == ENOMEM || error == EMFILE ||
           error == ENFILE || error == EFBIG || error == EAGAIN || error == ETIMEDOUT;
}

const char *failure_text(void) {
    return last_text;
}
