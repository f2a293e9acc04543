/* What the lower layers need of the higher ones. */
#include "shim/control/idle_thread.h"
#include "shim/core/gate.h"
#include "shim/core/heap_fragmentation.h"
#include "shim/intercept/symbol_lookup.h"
#include "shim/objects/context/context_stack.h"
#include "shim/objects/context/stream_capture.h"

static void on_slow_entry(void) {
    context_stack_refresh();
    heap_holes_fill();
}

static void on_thread_end(void) {
    context_stack_end_thread();
    captures_end_thread();
}

const struct gate_callbacks gate_callbacks = {lookup_load_driver, on_slow_entry, on_thread_end};

void (*const context_on_created)(struct object *context) = idle_thread_note_context;
