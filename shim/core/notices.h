/* What snapctl has told this process in each restore so far, since a copy can be dumped too. Every
 * thread is sent every notice, so that none runs without it. */
#pragma once

#include <stddef.h>

#define NOTICE_BYTES 24

/* Start from {0}. */
struct notices {
    struct {
        _Alignas(8) char content[NOTICE_BYTES];
        int serial;
    } items[16384]; /* unused pages cost nothing */
    _Atomic size_t count;
};

/* For the signal's handler. Does nothing if another thread has added it. */
void notices_add(struct notices *notices, int serial, const void *content, size_t size);
