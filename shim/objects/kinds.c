/* The table of every kind of object, by the type of its record. */
#include "shim/objects/object.h"

extern const struct kind context_kind, limit_kind, module_kind, library_kind, library_module_kind,
    kernel_kind, function_kind, kernel_function_kind, attribute_kind, global_kind, stream_kind,
    stream_attribute_kind, event_kind, arena_kind, region_kind, allocation_kind, pinned_kind,
    registered_kind, reservation_kind, physical_kind, mapping_kind, pool_kind, graph_kind,
    exec_kind, peer_kind;

static const struct kind foreign_kind = {.has_handle = true};

const struct kind *const kinds[RECORD_TYPE_END] = {
    [RECORD_FOREIGN] = &foreign_kind,
    [RECORD_ARENA] = &arena_kind,
    [RECORD_CONTEXT] = &context_kind,
    [RECORD_LIMIT] = &limit_kind,
    [RECORD_MODULE] = &module_kind,
    [RECORD_LIBRARY] = &library_kind,
    [RECORD_LIBRARY_MODULE] = &library_module_kind,
    [RECORD_KERNEL] = &kernel_kind,
    [RECORD_FUNCTION] = &function_kind,
    [RECORD_KERNEL_FUNCTION] = &kernel_function_kind,
    [RECORD_ATTRIBUTE] = &attribute_kind,
    [RECORD_GLOBAL] = &global_kind,
    [RECORD_STREAM] = &stream_kind,
    [RECORD_STREAM_ATTRIBUTE] = &stream_attribute_kind,
    [RECORD_EVENT] = &event_kind,
    [RECORD_REGION] = &region_kind,
    [RECORD_ALLOCATION] = &allocation_kind,
    [RECORD_PINNED] = &pinned_kind,
    [RECORD_REGISTERED] = &registered_kind,
    [RECORD_RESERVATION] = &reservation_kind,
    [RECORD_PHYSICAL] = &physical_kind,
    [RECORD_MAPPING] = &mapping_kind,
    [RECORD_POOL] = &pool_kind,
    [RECORD_GRAPH] = &graph_kind,
    [RECORD_GRAPH_EXEC] = &exec_kind,
    [RECORD_PEER] = &peer_kind,
    [RECORD_MANAGED] = &foreign_kind, /* these two are only ever in a stored log */
    [RECORD_ARRAY] = &foreign_kind,
};
