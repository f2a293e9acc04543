#include "shim/objects/code/global.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/code/global_aliases.h"
#include "shim/objects/code/module.h"

static struct object *intern_global(struct object *module, const char *name, CUdeviceptr real,
                                    size_t size) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* one alias for each */
    LOCK_SCOPE(&lock);
    struct object *known = object_of_real((void *)real);
    if (known && known->owner == module)
        return known;
    uint64_t alias = alias_choose(real, size);
    if (!alias) {
        blocker_note(BLOCKER_UNSEEN_OBJECT, name);
        return NULL;
    }
    return object_add(&(struct object){
        .record = {.type = RECORD_GLOBAL,
                   .handle = alias,
                   .name = (char *)name,
                   .global = {.size = size, .address = real}},
        .real = (void *)real,
        .owner = module,
    });
}

/* Logs a global that the program has just looked up, and gives it the alias. */
static void looked_up(struct object *module, const char *name, CUdeviceptr *address) {
    CUdeviceptr real = 0;
    size_t size = 0;
    if (!module || !address)
        return;
    if (DRIVER_CALL(cuModuleGetGlobal_v2, &real, &size, module->real, name) < 0) {
        blocker_note(BLOCKER_UNSEEN_OBJECT, name);
        return;
    }
    struct object *global = size ? intern_global(module, name, real, size) : NULL;
    if (global) {
        global->used = true;
        *address = global->record.handle;
    }
}

CUresult hook_cuModuleGetGlobal_v2(CUdeviceptr *dptr, size_t *bytes, CUmodule hmod,
                                   const char *name) {
    CUresult status = driver.cuModuleGetGlobal_v2(dptr, bytes, to_driver(hmod), name);
    if (status == CUDA_SUCCESS)
        looked_up(module_in_use(hmod, "a module loaded by a private call"), name, dptr);
    return status;
}

CUresult hook_cuLibraryGetGlobal(CUdeviceptr *dptr, size_t *bytes, CUlibrary library,
                                 const char *name) {
    CUresult status = driver.cuLibraryGetGlobal(dptr, bytes, to_driver(library), name);
    struct object *object = status ? NULL : module_in_use(library, "cuLibraryGetGlobal");
    struct object *module = NULL;
    if (object && library_module(object, &module) != CUDA_SUCCESS)
        blocker_note(BLOCKER_UNSEEN_OBJECT, name);
    looked_up(module, name, dptr);
    return status;
}

int globals_discover(struct object *module, const struct image_symbols *symbols) {
    for (size_t i = 0; !module->is_searched && i < symbols->global_count; i++) {
        const struct image_global *symbol = &symbols->globals[i];
        CUdeviceptr real = 0;
        size_t size = 0;
        CUresult status = driver.cuModuleGetGlobal_v2(&real, &size, module->real, symbol->name);
        /* The symbols may be of code that the driver did not pick, or that its JIT left out. */
        if (status == CUDA_ERROR_NOT_FOUND || (status == CUDA_SUCCESS && size == 0))
            continue;
        TRY(driver_check(status, "cuModuleGetGlobal"));
        struct object *global = intern_global(module, symbol->name, real, size);
        if (!global)
            return fail_memory();
        global->record.global.holds_address = symbol->holds_address;
    }
    module->is_searched = true;
    return 0;
}

static int freeze_global(struct object *global) {
    global->record.global.address = (uintptr_t)global->real;
    global->record.global.looked_up |= global->used;
    return 0;
}

/* The engine puts the contents back, once every global has its new address. */
static int replay_global(struct object *global) {
    const struct record *record = &global->record;
    CUdeviceptr real = 0;
    size_t size = 0;
    TRY(DRIVER_CALL(cuModuleGetGlobal_v2, &real, &size, global->owner->real, record->name));
    if (size != record->global.size)
        return fail(OUTCOME_REFUSED, "the global %s has another size on this GPU", record->name);
    object_origin(global)->used = true;
    return object_set_real(global, (void *)real);
}

const struct kind global_kind = {.freeze = freeze_global, .replay = replay_global};
