#include "shim/objects/code/module.h"

#include "common/base/util.h"
#include "hooks.h"
#include "shim/core/blockers.h"
#include "shim/objects/code/images.h"
#include "shim/objects/code/jit_options.h"
#include "shim/objects/context/context.h"
#include "shim/objects/graphs/graph.h"

/* Logs a load, and returns the handle for the program. Takes over `image`, which may be NULL. */
static void *loaded(struct object *context, void *real, struct image *image,
                    const struct jit_text *options) {
    if (!image)
        blocker_note(BLOCKER_UNSEEN_OBJECT, failure_text());
    struct object *object = object_add(&(struct object){
        .record = {.type = context ? RECORD_MODULE : RECORD_LIBRARY,
                   .name = options && options->text[0] ? (char *)options->text : NULL},
        .real = real,
        .owner = context,
        .image = image,
        .problem = options ? options->problem : NULL,
    });
    if (object)
        object->used = context != NULL; /* a module's globals are there from the start */
    else
        image_release(image);
    return handle_or(object, real);
}

/* The image is at `memory`, or else in the file at `path`. A library has no device yet, so its
 * image is judged for the first. */
static struct image *image_of(const void *memory, const char *path, const struct object *context) {
    if (!memory)
        return image_from_file(path);
    unsigned capability = 0;
    if (driver_capability(context ? (CUdevice)context->record.context.device : 0, &capability) < 0)
        return NULL;
    if (!image_is_linked_at_load(memory, capability))
        return image_from_memory(memory);
    failure_set("relocatable code that the driver links as it loads");
    return NULL;
}

static CUresult module_loaded(CUresult status, CUmodule *module, const void *memory,
                              const char *path, const struct jit_text *options) {
    struct object *context = status ? NULL : context_of_new_object("a module");
    if (context)
        *module = loaded(context, *module, image_of(memory, path, context), options);
    return status;
}

CUresult hook_cuModuleLoad(CUmodule *module, const char *fname) {
    return module_loaded(driver.cuModuleLoad(module, fname), module, NULL, fname, NULL);
}

CUresult hook_cuModuleLoadData(CUmodule *module, const void *image) {
    return module_loaded(driver.cuModuleLoadData(module, image), module, image, NULL, NULL);
}

CUresult hook_cuModuleLoadFatBinary(CUmodule *module, const void *fatCubin) {
    return module_loaded(driver.cuModuleLoadFatBinary(module, fatCubin), module, fatCubin, NULL,
                         NULL);
}

CUresult hook_cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned int numOptions,
                                 CUjit_option *options, void **optionValues) {
    struct jit_text text;
    jit_options_write(numOptions, options, optionValues, &text);
    CUresult status = driver.cuModuleLoadDataEx(module, image, numOptions, options, optionValues);
    return module_loaded(status, module, image, NULL, &text);
}

CUresult hook_cuModuleUnload(CUmodule hmod) {
    struct object *module = object_find_typed(hmod, RECORD_MODULE);
    return OBJECT_DESTROY(module, driver.cuModuleUnload(to_driver(hmod)));
}

static CUresult library_loaded(CUresult status, CUlibrary *library, const void *memory,
                               const char *path, const CUlibraryOption *keys, unsigned count,
                               struct jit_text *text) {
    if (status != CUDA_SUCCESS)
        return status;
    for (unsigned i = 0; i < count; i++)
        if (keys[i] != CU_LIBRARY_BINARY_IS_PRESERVED)
            text->problem = "a library with a table of host functions or data";
    *library = loaded(NULL, *library, image_of(memory, path, NULL), text);
    return status;
}

CUresult hook_cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jitOptions,
                                void **jitOptionsValues, unsigned int numJitOptions,
                                CUlibraryOption *libraryOptions, void **libraryOptionValues,
                                unsigned int numLibraryOptions) {
    struct jit_text text;
    jit_options_write(numJitOptions, jitOptions, jitOptionsValues, &text);
    CUresult status =
        driver.cuLibraryLoadData(library, code, jitOptions, jitOptionsValues, numJitOptions,
                                 libraryOptions, libraryOptionValues, numLibraryOptions);
    return library_loaded(status, library, code, NULL, libraryOptions, numLibraryOptions, &text);
}

CUresult hook_cuLibraryLoadFromFile(CUlibrary *library, const char *fileName,
                                    CUjit_option *jitOptions, void **jitOptionsValues,
                                    unsigned int numJitOptions, CUlibraryOption *libraryOptions,
                                    void **libraryOptionValues, unsigned int numLibraryOptions) {
    struct jit_text text;
    jit_options_write(numJitOptions, jitOptions, jitOptionsValues, &text);
    CUresult status =
        driver.cuLibraryLoadFromFile(library, fileName, jitOptions, jitOptionsValues, numJitOptions,
                                     libraryOptions, libraryOptionValues, numLibraryOptions);
    return library_loaded(status, library, NULL, fileName, libraryOptions, numLibraryOptions,
                          &text);
}

CUresult hook_cuLibraryUnload(CUlibrary library) {
    struct object *object = object_find_typed(library, RECORD_LIBRARY);
    return OBJECT_DESTROY(object, driver.cuLibraryUnload(to_driver(library)));
}

struct object *module_in_use(const void *handle, const char *call) {
    struct object *object = object_find(handle), *origin = object_origin(object);
    if (origin)
        origin->used = true;
    else
        blocker_note(BLOCKER_UNSEEN_OBJECT, call);
    return origin ? object : NULL;
}

static struct object *intern_library_module(struct object *library, CUmodule real) {
    struct object *context = context_of_new_object("a library's module");
    if (!library || !context)
        return NULL;
    return object_intern(&(struct object){
        .record.type = RECORD_LIBRARY_MODULE, .real = real, .owner = context, .source = library});
}

CUresult hook_cuLibraryGetModule(CUmodule *pMod, CUlibrary library) {
    CUresult status = driver.cuLibraryGetModule(pMod, to_driver(library));
    if (status == CUDA_SUCCESS)
        *pMod = handle_or(
            intern_library_module(module_in_use(library, "cuLibraryGetModule"), *pMod), *pMod);
    return status;
}

CUresult library_module(struct object *library, struct object **ret_module) {
    CUmodule real = NULL;
    CUresult status = driver.cuLibraryGetModule(&real, library->real);
    *ret_module = status ? NULL : intern_library_module(library, real);
    return status || *ret_module ? status : CUDA_ERROR_OUT_OF_MEMORY;
}

/* The bytes come from the store, since a file that held them may have changed. */
int module_keep_image(struct object *object, struct snapshot *snapshot) {
    if (object->image && image_bytes(object->image))
        return 0;
    AUTO_FREE void *bytes = NULL;
    TRY(snapshot_load(snapshot, &object->record.content, &bytes));
    struct image *image = image_from_bytes(bytes, object->record.content.size);
    if (!image)
        return fail_memory();
    object_replace_image(object, image);
    return 0;
}

static int replay_load(struct object *object, struct snapshot *snapshot) {
    AUTO_FREE void *loaded = NULL;
    if (!object->image)
        TRY(module_keep_image(object, snapshot));
    const void *bytes = image_bytes(object->image);
    if (!bytes) {
        TRY(snapshot_load(snapshot, &object->record.content, &loaded));
        bytes = loaded;
    }

    object->used = object->owner != NULL;
    struct jit_options options;
    jit_options_read(object->record.name, &options);
    void *real = NULL;
    if (object->record.type == RECORD_MODULE)
        TRY(DRIVER_CALL(cuModuleLoadDataEx, (CUmodule *)&real, bytes, options.count, options.keys,
                        options.values));
    else
        TRY(DRIVER_CALL(cuLibraryLoadData, (CUlibrary *)&real, bytes, options.keys, options.values,
                        options.count, NULL, NULL, 0));
    return object_set_real(object, real);
}

static int replay_library_module(struct object *module) {
    CUmodule real = NULL;
    TRY(DRIVER_CALL(cuLibraryGetModule, &real, module->source->real));
    return object_set_real(module, real);
}

const struct kind module_kind = {
    .has_handle = true, .replay_stored = replay_load, .forget = graphs_note_ended};
const struct kind library_kind = {
    .has_handle = true, .replay_stored = replay_load, .forget = graphs_note_ended};
const struct kind library_module_kind = {.has_handle = true, .replay = replay_library_module};
