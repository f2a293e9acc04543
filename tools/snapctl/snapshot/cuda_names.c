#include "tools/snapctl/snapshot/cuda_names.h"

#include <cuda.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define SYMBOLS_MAX 10

struct symbol {
    uint64_t value;
    const char *name;
};

#define NAMED(symbol)                                                                              \
    { symbol, #symbol }

static const struct {
    struct symbol symbols[SYMBOLS_MAX + 1]; /* the last has no name */
    bool flags;
} sets[] = {
    [SYMBOLS_CONTEXT_FLAGS] = {{NAMED(CU_CTX_SCHED_AUTO), NAMED(CU_CTX_SCHED_SPIN),
                                NAMED(CU_CTX_SCHED_YIELD), NAMED(CU_CTX_SCHED_BLOCKING_SYNC),
                                NAMED(CU_CTX_MAP_HOST), NAMED(CU_CTX_LMEM_RESIZE_TO_MAX),
                                NAMED(CU_CTX_COREDUMP_ENABLE), NAMED(CU_CTX_USER_COREDUMP_ENABLE),
                                NAMED(CU_CTX_SYNC_MEMOPS)},
                               .flags = true},
    [SYMBOLS_STREAM_FLAGS] = {{NAMED(CU_STREAM_DEFAULT), NAMED(CU_STREAM_NON_BLOCKING)},
                              .flags = true},
    [SYMBOLS_EVENT_FLAGS] = {{NAMED(CU_EVENT_DEFAULT), NAMED(CU_EVENT_BLOCKING_SYNC),
                              NAMED(CU_EVENT_DISABLE_TIMING), NAMED(CU_EVENT_INTERPROCESS)},
                             .flags = true},
    [SYMBOLS_PINNED_FLAGS] = {{NAMED(CU_MEMHOSTALLOC_PORTABLE), NAMED(CU_MEMHOSTALLOC_DEVICEMAP),
                               NAMED(CU_MEMHOSTALLOC_WRITECOMBINED)},
                              .flags = true},
    [SYMBOLS_REGISTERED_FLAGS] = {{NAMED(CU_MEMHOSTREGISTER_PORTABLE),
                                   NAMED(CU_MEMHOSTREGISTER_DEVICEMAP),
                                   NAMED(CU_MEMHOSTREGISTER_IOMEMORY),
                                   NAMED(CU_MEMHOSTREGISTER_READ_ONLY)},
                                  .flags = true},
    [SYMBOLS_LIMIT] = {{NAMED(CU_LIMIT_STACK_SIZE), NAMED(CU_LIMIT_PRINTF_FIFO_SIZE),
                        NAMED(CU_LIMIT_MALLOC_HEAP_SIZE), NAMED(CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH),
                        NAMED(CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT),
                        NAMED(CU_LIMIT_MAX_L2_FETCH_GRANULARITY),
                        NAMED(CU_LIMIT_PERSISTING_L2_CACHE_SIZE)},
                       .flags = false},
    [SYMBOLS_CACHE_CONFIG] = {{NAMED(CU_FUNC_CACHE_PREFER_NONE), NAMED(CU_FUNC_CACHE_PREFER_SHARED),
                               NAMED(CU_FUNC_CACHE_PREFER_L1), NAMED(CU_FUNC_CACHE_PREFER_EQUAL)},
                              .flags = false},
    [SYMBOLS_SHARED_CONFIG] = {{NAMED(CU_SHARED_MEM_CONFIG_DEFAULT_BANK_SIZE),
                                NAMED(CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE),
                                NAMED(CU_SHARED_MEM_CONFIG_EIGHT_BYTE_BANK_SIZE)},
                               .flags = false},
    [SYMBOLS_FUNCTION_ATTRIBUTE] = {{NAMED(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES),
                                     NAMED(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT),
                                     NAMED(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH),
                                     NAMED(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT),
                                     NAMED(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH),
                                     NAMED(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED),
                                     NAMED(CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)},
                                    .flags = false},
    [SYMBOLS_STREAM_ATTRIBUTE] = {{NAMED(CU_STREAM_ATTRIBUTE_ACCESS_POLICY_WINDOW),
                                   NAMED(CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY),
                                   NAMED(CU_STREAM_ATTRIBUTE_PRIORITY),
                                   NAMED(CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP),
                                   NAMED(CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN)},
                                  .flags = false},
    [SYMBOLS_JIT_OPTION] = {{NAMED(CU_JIT_MAX_REGISTERS), NAMED(CU_JIT_THREADS_PER_BLOCK),
                             NAMED(CU_JIT_OPTIMIZATION_LEVEL), NAMED(CU_JIT_TARGET_FROM_CUCONTEXT),
                             NAMED(CU_JIT_TARGET), NAMED(CU_JIT_FALLBACK_STRATEGY),
                             NAMED(CU_JIT_GENERATE_DEBUG_INFO), NAMED(CU_JIT_LOG_VERBOSE),
                             NAMED(CU_JIT_GENERATE_LINE_INFO), NAMED(CU_JIT_CACHE_MODE)},
                            .flags = false},
};

static void append(struct cuda_name *result, const char *name) {
    size_t used = strlen(result->text);
    (void)snprintf(result->text + used, sizeof result->text - used, "%s%s", used ? " | " : "",
                   name);
}

struct cuda_name cuda_name(enum cuda_name_set set, uint64_t value) {
    struct cuda_name result = {""};
    uint64_t unnamed = value;
    for (const struct symbol *symbol = sets[set].symbols; symbol->name; symbol++)
        if (symbol->value == value || (sets[set].flags && symbol->value & value)) {
            append(&result, symbol->name);
            unnamed &= ~symbol->value;
        }
    if (unnamed || !*result.text) {
        char number[24];
        (void)snprintf(number, sizeof number, sets[set].flags ? "%#" PRIx64 : "%" PRIu64, unnamed);
        append(&result, number);
    }
    return result;
}
