/* The driver's private tables, which NVIDIA's own libraries get from cuGetExportTable. They are
 * undocumented: what this file knows was observed on driver 580 with CUDA 13's libraries. */
#include <stdatomic.h>

#include "common/base/loaded_libraries.h"
#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/core/gate.h"
#include "shim/core/passthrough_wrappers.h"
#include "shim/intercept/symbol_lookup.h"
#include "shim/objects/code/function.h"
#include "shim/objects/context/context.h"
#include "shim/objects/context/context_storage.h"
#include "shim/objects/graphs/deferred.h"

#define TABLE_SIZE_MAX 8192
#define STORAGE_TABLE 0xc693336e
#define STORAGE_TABLE_ENTRIES 3
#define STORAGE_GET 2

/* A table goes by the first four bytes of its UUID. These are handed out as they are. */
static const uint32_t untouched_tables[] = {
    0x6bd5fb6c, 0xd4082055, /* the runtime checks their addresses */
    0x69a28e9f,             /* NVML's; it and the rest take no context or handle */
    0xa094798c,             /* buffers for tools */
    0xda9151d3,             /* NVRTC's cache */
    0xf8cff951,             /* the error log */
};

static void translate_argument(struct opaque_call *call, size_t index) {
    call->arguments[index] = (uintptr_t)to_driver((void *)call->arguments[index]);
}

static bool succeeded(uint64_t result) {
    return (CUresult)result == CUDA_SUCCESS;
}

/* (context, ...) */
static uint64_t takes_context(struct opaque_call *call) {
    translate_argument(call, 0);
    return opaque_proceed(call);
}

/* (CUcontext *current) */
static uint64_t gets_context(struct opaque_call *call) {
    uint64_t result = opaque_proceed(call);
    CUcontext *context = (CUcontext *)call->arguments[0];
    if (succeeded(result) && context)
        *context = to_program(*context);
    return result;
}

/* (context, uint64_t *id). cuBLASLt and cuFFT key their caches by it. */
static uint64_t gets_context_id(struct opaque_call *call) {
    struct object *context = context_or_current((CUcontext)call->arguments[0]);
    uint64_t result = takes_context(call);
    if (succeeded(result) && context)
        object_keep_first_id(context, (unsigned long long *)call->arguments[1]);
    return result;
}

/* cuBLAS turns a stream into one of the driver's inner pointers, and uses that in its next call.
 * The pointer would not survive a replay, so the thread stays inside the gate in between. */
static _Thread_local bool holds_inner_stream;

/* (context, stream, void **inner) */
static uint64_t gets_inner_stream(struct opaque_call *call) {
    translate_argument(call, 1);
    uint64_t result = takes_context(call);
    if (succeeded(result) && !holds_inner_stream)
        holds_inner_stream = gate_enter(__func__) == CUDA_SUCCESS;
    return result;
}

/* (context, inner, uint64_t *id) */
static uint64_t uses_inner_stream(struct opaque_call *call) {
    uint64_t result = takes_context(call);
    if (holds_inner_stream)
        gate_leave();
    holds_inner_stream = false;
    return result;
}

/* cuFFT gets its functions from a callback, one of whose arguments is the function. */
typedef uint64_t function_visitor(void *, void *, void *, void *);
static _Thread_local struct {
    function_visitor *visitor;
    const struct object *module;
} visit;

static void *to_program_if_visited(void *argument) {
    const struct object *function = object_of_real(argument);
    return function && function->owner == visit.module ? object_handle(function) : argument;
}

static uint64_t visit_function(void *a, void *b, void *c, void *d) {
    return visit.visitor(to_program_if_visited(a), to_program_if_visited(b),
                         to_program_if_visited(c), to_program_if_visited(d));
}

/* (context, module, visitor, void *visitor_data) */
static uint64_t visits_functions(struct opaque_call *call) {
    struct object *module = object_find((void *)call->arguments[1]);
    if (module) {
        functions_adopt(module);
        visit.module = module;
        visit.visitor = (function_visitor *)call->arguments[2];
        call->arguments[1] = (uintptr_t)module->real;
        call->arguments[2] = (uintptr_t)visit_function;
    }
    return takes_context(call);
}

/* The profiler, the video decoder (which nvJPEG uses too) and OptiX can be started after a replay,
 * because they pass handles as plain arguments. */
enum caller_kind {
    CALLER_UNKNOWN,
    CALLER_PROFILER,
    CALLER_PLAIN
};

struct caller_code {
    uintptr_t start, size;
    enum caller_kind kind;
    const char *name;
};

static struct caller_code search_for_caller(const void *address) {
    struct dl_phdr_info library;
    if (!library_at(address, &library))
        return (struct caller_code){.name = "the program"};
    const Elf64_Phdr *code = library_segment(&library, PT_LOAD, (uintptr_t)address);
    struct caller_code caller = {library.dlpi_addr + code->p_vaddr, code->p_memsz, CALLER_UNKNOWN,
                                 *library.dlpi_name ? basename(library.dlpi_name) : "the program"};
    if (library_is_named(&library, "libcupti."))
        caller.kind = CALLER_PROFILER;
    if (library_is_named(&library, "libnvcuvid.") || library_is_named(&library, "libnvoptix.") ||
        library_is_named(&library, "libnvidia-rtcore."))
        caller.kind = CALLER_PLAIN;
    return caller;
}

/* Searches are rare, because a fork during one would hang the child's loader. */
static struct caller_code find_caller(const void *address) {
    static _Thread_local struct caller_code recent[4];
    static _Thread_local unsigned count;
    for (size_t i = 0; i < COUNT_OF(recent); i++)
        if ((uintptr_t)address - recent[i].start < recent[i].size)
            return recent[i];
    return recent[count++ % COUNT_OF(recent)] = search_for_caller(address);
}

/* What it makes is in no log. The driver's checkpoint loses some of it too, such as a decoder's. */
static uint64_t unclassified(struct opaque_call *call) {
    static atomic_bool has_unclassified;
    struct caller_code caller = find_caller(call->caller);
    if (contexts_replayed && caller.kind == CALLER_UNKNOWN)
        return lookup_refuse(call);
    deferred_finish();
    if (!atomic_exchange(&has_unclassified, true)) {
        char detail[96];
        (void)snprintf(detail, sizeof detail, "%s, from %s", call->name, caller.name);
        blocker_note(BLOCKER_PRIVATE_CALL, detail);
    }
    /* The profiler calls with its locks held, which the engine's own calls need. It leaves the
     * program's memory alone, and the context now stays. Its callbacks bring it real handles. */
    bool is_profiler = caller.kind == CALLER_PROFILER;
    if (is_profiler)
        gate_exempt_code(caller.start, caller.size);
    for (size_t i = 0; i < OPAQUE_REGISTERS; i++)
        if (!is_profiler || !object_of_real((void *)call->arguments[i]))
            translate_argument(call, i);
    return opaque_proceed(call);
}

static const struct known_entry {
    uint32_t table;
    unsigned index;
    opaque_handler *handler;
} known_entries[] = {
    /* These take no handles. */
    {0x1734dc26, 4, opaque_proceed},         {0x1734dc26, 13, opaque_proceed},
    {0x263e8860, 3, opaque_proceed},         {0xcd3ea2c6, 1, opaque_proceed},

    {0x21318c60, 4, gets_context_id},        {0x21318c60, 39, uses_inner_stream},
    {0x21318c60, 51, gets_inner_stream},     {0x263e8860, 2, takes_context},
    {0x42d85a81, 2, gets_context},           {0x6e163fbe, 7, visits_functions},
    {STORAGE_TABLE, 0, context_storage_put}, {STORAGE_TABLE, 1, context_storage_delete},
};

static opaque_handler *handler_of(uint32_t table, size_t index) {
    for (size_t i = 0; i < COUNT_OF(known_entries); i++)
        if (known_entries[i].table == table && known_entries[i].index == index)
            return known_entries[i].handler;
    return unclassified;
}

struct wrapped_table {
    struct wrapped_table *next;
    void *const *real;
    void *entries[];
};

static const void *wrap_table(uint32_t id, void *const *real) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct wrapped_table *tables;
    LOCK_SCOPE(&lock);
    for (const struct wrapped_table *table = tables; table; table = table->next)
        if (table->real == real)
            return table->entries;

    /* Every table but one starts with its size in bytes. */
    size_t size = id == STORAGE_TABLE ? STORAGE_TABLE_ENTRIES * sizeof *real : (size_t)real[0];
    char name[48];
    (void)snprintf(name, sizeof name, "private table %08x", id);
    struct wrapped_table *table = NULL;
    if (size > 0 && size <= TABLE_SIZE_MAX && size % sizeof *real == 0)
        table = calloc(1, sizeof *table + size + sizeof *real);
    if (!table) {
        blocker_note(BLOCKER_UNWRAPPED, name);
        return real;
    }
    for (size_t i = 0; i < size / sizeof *real; i++) {
        (void)snprintf(name, sizeof name, "private call %08x:%zu", id, i);
        table->entries[i] =
            driver_owns_code(real[i]) ? opaque_wrap(name, real[i], handler_of(id, i)) : real[i];
    }
    if (id == STORAGE_TABLE)
        table->entries[STORAGE_GET] = context_storage_wrap_get(real[STORAGE_GET]);
    table->real = real;
    table->next = tables;
    tables = table;
    return table->entries;
}

CUresult hook_cuGetExportTable(const void **ppExportTable, const CUuuid *pExportTableId) {
    CUresult status = driver.cuGetExportTable(ppExportTable, pExportTableId);
    if (status != CUDA_SUCCESS)
        return status;
    uint32_t id;
    memcpy(&id, pExportTableId->bytes, sizeof id);
    id = __builtin_bswap32(id);
    for (size_t i = 0; i < COUNT_OF(untouched_tables); i++)
        if (untouched_tables[i] == id)
            return status;
    *ppExportTable = wrap_table(id, *ppExportTable);
    return status;
}
