#include "tools/snapctl/snapshot/log_trace.h"

#include <inttypes.h>

#include "tools/snapctl/base/output.h"
#include "tools/snapctl/snapshot/cuda_names.h"
#include "tools/snapctl/snapshot/open.h"

#define HEX "0x%" PRIx64
#define DECIMAL "%" PRIu64

struct tracer {
    const struct log *log;
    void (*emit)(const struct record *record, const char *call, void *context);
    void *context;
    const struct record *record;
    const struct record *current; /* the context that the calls so far left current */
};

__attribute__((format(printf, 2, 3))) static void call(struct tracer *tracer, const char *format,
                                                       ...) {
    AUTO_FREE char *text = TEXT_OF_ARGUMENTS(format);
    tracer->emit(tracer->record, text, tracer->context);
}

static const struct record *owner_of(const struct tracer *tracer) {
    return log_record(tracer->log, tracer->record->owner);
}

static uint64_t source_handle(const struct tracer *tracer) {
    return log_record(tracer->log, tracer->record->source)->handle;
}

static void make_current(struct tracer *tracer, const struct record *context) {
    if (tracer->current != context)
        call(tracer, "cuCtxSetCurrent(context " HEX ")", context->handle);
    tracer->current = context;
}

static void trace_context(struct tracer *tracer, const struct record *record) {
    struct cuda_name flags = cuda_name(SYMBOLS_CONTEXT_FLAGS, record->context.flags);
    uint64_t device = record->context.device;
    if (record->context.primary) {
        call(tracer, "cuDevicePrimaryCtxSetFlags(device " DECIMAL ", %s)", device, flags.text);
        call(tracer, "cuDevicePrimaryCtxRetain(device " DECIMAL ") = context " HEX, device,
             record->handle);
        make_current(tracer, record);
    } else {
        call(tracer, "cuCtxCreate(%s, device " DECIMAL ") = context " HEX, flags.text, device,
             record->handle);
        tracer->current = record;
    }
    if (record->context.cache_config)
        call(tracer, "cuCtxSetCacheConfig(%s)",
             cuda_name(SYMBOLS_CACHE_CONFIG, record->context.cache_config).text);
    if (record->context.shared_config)
        call(tracer, "cuCtxSetSharedMemConfig(%s)",
             cuda_name(SYMBOLS_SHARED_CONFIG, record->context.shared_config).text);
}

/* Turns "7=3 0=32" into arguments, each after a comma. */
static char *jit_options_text(const char *options) {
    char *text = NULL;
    size_t size;
    FILE *file = must(open_memstream(&text, &size));
    AUTO_FREE char *copy = must(strdup(options ? options : ""));
    for (char *rest = copy, *option; (option = strsep(&rest, " "));) {
        char *value;
        uint64_t key = strtoull(option, &value, 10);
        if (*option)
            (void)fprintf(file, ", %s%s", cuda_name(SYMBOLS_JIT_OPTION, key).text, value);
    }
    return must(fclose(file) == 0 ? text : NULL);
}

static void trace_image(struct tracer *tracer, const struct record *record) {
    const char *function = record->name ? "cuModuleLoadDataEx" : "cuModuleLoadData";
    AUTO_FREE char *options = jit_options_text(record->name);
    call(tracer, "%s(<image %016" PRIx64 ", %s>%s) = %s " HEX,
         record->type == RECORD_LIBRARY ? "cuLibraryLoadData" : function, record->content.root.high,
         size_text(record->content.size).text, options, record_type_name(record->type),
         record->handle);
}

static void trace_attribute(struct tracer *tracer, const struct record *record) {
    const struct record *owner = owner_of(tracer);
    bool of_kernel = owner->type == RECORD_KERNEL;
    uint64_t key = record->setting.key, value = record->setting.value;
    const char *verb = "SetAttribute";
    AUTO_FREE char *setting = NULL;
    if (key == ATTRIBUTE_CACHE_CONFIG) {
        verb = "SetCacheConfig";
        setting = text_format("%s", cuda_name(SYMBOLS_CACHE_CONFIG, value).text);
    } else if (key == ATTRIBUTE_SHARED_CONFIG) {
        verb = "SetSharedMemConfig";
        setting = text_format("%s", cuda_name(SYMBOLS_SHARED_CONFIG, value).text);
    } else {
        setting =
            text_format("%s, %d", cuda_name(SYMBOLS_FUNCTION_ATTRIBUTE, key).text, (int)value);
    }

    if (of_kernel)
        call(tracer, "cuKernel%s(kernel " HEX ", %s, device " DECIMAL ")", verb, owner->handle,
             setting, record->setting.device);
    else
        call(tracer, "cuFunc%s(function " HEX ", %s)", verb, owner->handle, setting);
}

static void trace_contents(struct tracer *tracer, const char *function) {
    const struct record *record = tracer->record;
    if (record->content.size)
        call(tracer, "%s(" HEX ", <saved bytes>, " DECIMAL ")", function, record->handle,
             record->content.size);
}

static void trace_stream_attribute(struct tracer *tracer, const struct record *record) {
    const uint64_t *words = record->stream_attribute.value;
    AUTO_FREE char *value = words[1] | words[2] | words[3]
                                ? text_format("{" HEX ", " HEX ", " HEX ", " HEX "}", words[0],
                                              words[1], words[2], words[3])
                                : text_format(DECIMAL, words[0]);
    call(tracer, "cuStreamSetAttribute(stream " HEX ", %s, %s)", owner_of(tracer)->handle,
         cuda_name(SYMBOLS_STREAM_ATTRIBUTE, record->stream_attribute.key).text, value);
}

static void trace_memory(struct tracer *tracer, const struct record *record) {
    uint64_t address = record->handle, size = record->memory.size;
    switch (record->type) {
    case RECORD_ARENA:
    case RECORD_RESERVATION:
        call(tracer, "cuMemAddressReserve(" DECIMAL ") = " HEX, size, address);
        break;
    case RECORD_REGION:
        call(tracer, "cuMemMap(" HEX ", cuMemCreate(" DECIMAL ", device " DECIMAL "))", address,
             size, record->memory.device);
        trace_contents(tracer, "cuMemcpyHtoD");
        break;
    case RECORD_ALLOCATION:
        if (owner_of(tracer)->type == RECORD_POOL)
            call(tracer, "cuMemAllocFromPoolAsync(" DECIMAL ", pool " HEX ") = " HEX, size,
                 owner_of(tracer)->handle, address);
        else
            call(tracer, "cuMemAlloc(" DECIMAL ") = " HEX, size, address);
        break;
    case RECORD_PHYSICAL:
        call(tracer, "cuMemRetainAllocationHandle(" HEX ") = memory handle " HEX, address, address);
        break;
    case RECORD_MAPPING:
        call(tracer, "cuMemMap(" HEX ", " DECIMAL ", " DECIMAL ", memory handle " HEX ")", address,
             size, record->mapping.offset, source_handle(tracer));
        break;
    case RECORD_PINNED:
        call(tracer, "cuMemHostAlloc(" DECIMAL ", %s) = " HEX, size,
             cuda_name(SYMBOLS_PINNED_FLAGS, record->memory.flags).text, address);
        trace_contents(tracer, "memcpy");
        break;
    default:
        call(tracer, "cuMemHostRegister(" HEX ", " DECIMAL ", %s)", address, size,
             cuda_name(SYMBOLS_REGISTERED_FLAGS, record->memory.flags).text);
    }
}

static void trace_pool(struct tracer *tracer, const struct record *record) {
    uint64_t device = record->pool.device;
    bool is_default = record->pool.flags & POOL_DEFAULT;
    call(tracer, "%s(device " DECIMAL ") = pool " HEX,
         is_default ? "cuDeviceGetDefaultMemPool" : "cuMemPoolCreate", device, record->handle);
    if (record->pool.threshold)
        call(tracer,
             "cuMemPoolSetAttribute(pool " HEX ", CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, " DECIMAL ")",
             record->handle, record->pool.threshold);
    if (record->pool.is_current && !is_default)
        call(tracer, "cuDeviceSetMemPool(device " DECIMAL ", pool " HEX ")", device,
             record->handle);
}

static void trace_driver_block(struct tracer *tracer, const struct record *record) {
    bool is_array = record->type == RECORD_ARRAY;
    call(tracer, "%s(" DECIMAL ") = " HEX, is_array ? "cuArray3DCreate" : "cuMemAllocManaged",
         record->driver_block.size, record->handle);
    trace_contents(tracer, is_array ? "cuMemcpy3D" : "cuMemcpyHtoD");
}

static void trace_record(struct tracer *tracer, const struct record *record) {
    uint64_t handle = record->handle;
    switch (record->type) {
    case RECORD_CONTEXT:
        trace_context(tracer, record);
        break;
    case RECORD_LIMIT:
        call(tracer, "cuCtxSetLimit(%s, " DECIMAL ")",
             cuda_name(SYMBOLS_LIMIT, record->setting.key).text, record->setting.value);
        break;
    case RECORD_PEER:
        call(tracer, "cuCtxEnablePeerAccess(context " HEX ")", source_handle(tracer));
        break;
    case RECORD_MODULE:
    case RECORD_LIBRARY:
        trace_image(tracer, record);
        break;
    case RECORD_LIBRARY_MODULE:
        call(tracer, "cuLibraryGetModule(library " HEX ") = module " HEX, source_handle(tracer),
             handle);
        break;
    case RECORD_KERNEL:
        call(tracer, "cuLibraryGetKernel(library " HEX ", \"%s\") = kernel " HEX,
             owner_of(tracer)->handle, record->name, handle);
        break;
    case RECORD_FUNCTION:
        call(tracer, "cuModuleGetFunction(module " HEX ", \"%s\") = function " HEX,
             owner_of(tracer)->handle, record->name, handle);
        break;
    case RECORD_KERNEL_FUNCTION:
        call(tracer, "cuKernelGetFunction(kernel " HEX ") = function " HEX, source_handle(tracer),
             handle);
        break;
    case RECORD_GLOBAL:
        call(tracer, "cuModuleGetGlobal(module " HEX ", \"%s\") = " HEX, owner_of(tracer)->handle,
             record->name, handle);
        trace_contents(tracer, "cuMemcpyHtoD");
        break;
    case RECORD_ATTRIBUTE:
        trace_attribute(tracer, record);
        break;
    case RECORD_STREAM:
        call(tracer, "cuStreamCreateWithPriority(%s, %d) = stream " HEX,
             cuda_name(SYMBOLS_STREAM_FLAGS, record->stream.flags).text,
             (int)record->stream.priority, handle);
        break;
    case RECORD_STREAM_ATTRIBUTE:
        trace_stream_attribute(tracer, record);
        break;
    case RECORD_EVENT:
        call(tracer, "cuEventCreate(%s) = event " HEX,
             cuda_name(SYMBOLS_EVENT_FLAGS, record->event.flags).text, handle);
        if (record->event.completed_ns)
            call(tracer, "cuEventRecord(event " HEX ", NULL)", handle);
        break;
    case RECORD_POOL:
        trace_pool(tracer, record);
        break;
    case RECORD_GRAPH:
        call(tracer, "cuGraphCreate() = graph " HEX, handle);
        break;
    case RECORD_GRAPH_EXEC:
        call(tracer,
             "cuGraphInstantiate(<" DECIMAL " nodes>, " DECIMAL ") = instantiated graph " HEX,
             record->graph.nodes, record->graph.flags, handle);
        break;
    case RECORD_MANAGED:
    case RECORD_ARRAY:
        trace_driver_block(tracer, record);
        break;
    default:
        trace_memory(tracer, record);
    }
}

_Static_assert(RECORD_TYPE_END == RECORD_ARRAY + 1, "each type of record needs a case");

void log_trace(const struct log *log,
               void (*emit)(const struct record *record, const char *call, void *context),
               void *context) {
    struct tracer tracer = {.log = log, .emit = emit, .context = context};
    for (size_t i = 0; i < log->count; i++) {
        const struct record *record = tracer.record = &log->records[i];
        if (record->owner && owner_of(&tracer)->type == RECORD_CONTEXT)
            make_current(&tracer, owner_of(&tracer));
        trace_record(&tracer, record);
    }
}
