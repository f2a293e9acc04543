#include "shim/control/api.h"

#include <stdio.h>

#include "common/base/util.h"

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool detached, restored, told;
    uint64_t ticket;
    uint32_t outcome;
    char text[FAILURE_TEXT_MAX];
    char *values;
    size_t values_size;
} news = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

void api_note_detached(bool detached) {
    LOCK_SCOPE(&news.lock);
    news.detached = detached;
    pthread_cond_broadcast(&news.changed);
}

void api_note_restored(char *values, size_t size) {
    LOCK_SCOPE(&news.lock);
    free(news.values);
    news.values = values;
    news.values_size = size;
    news.detached = false;
    news.restored = true;
    pthread_cond_broadcast(&news.changed);
}

void api_note_told(const struct request *request) {
    LOCK_SCOPE(&news.lock);
    if (request->told.ticket != news.ticket)
        return;
    news.told = true;
    news.outcome = MIN(request->told.outcome, OUTCOME_MISSING);
    (void)snprintf(news.text, sizeof news.text, "%.*s", FAILURE_TEXT_MAX - 1, request->told.text);
    pthread_cond_broadcast(&news.changed);
}
