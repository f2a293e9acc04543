#include "tools/snapctl/base/own_thread.h"

#include "common/base/failure.h"
#include "common/base/util.h"

struct call {
    int (*work)(void *context);
    void *context;
    int result;
    char text[FAILURE_TEXT_MAX];
};

static void *run(void *argument) {
    struct call *call = argument;
    call->result = call->work(call->context);
    COPY_TEXT(call->text, failure_text());
    return NULL;
}

int run_on_own_thread(int (*work)(void *context), void *context) {
    struct call call = {.work = work, .context = context};
    pthread_t thread;
    TRY(thread_start(&thread, run, &call));
    pthread_join(thread, NULL);
    return call.result < 0 ? fail(-call.result, "%s", call.text) : 0;
}
