/* Tells the formats apart. */
#include "common/module/image.h"

#include <string.h>

#include "common/module/bounded_read.h"
#include "common/module/cubin.h"
#include "common/module/fatbin.h"
#include "common/module/ptx_tokens.h"

/* No magic number has a zero byte, so this stops at the end of the shortest text. */
static bool has_magic(const void *bytes, uint32_t magic) {
    return strncmp(bytes, (const char *)&magic, sizeof magic) == 0;
}

static enum image_format format_of(const void *bytes) {
    if (has_magic(bytes, FATBIN_MAGIC))
        return FORMAT_FATBIN;
    return strncmp(bytes, ELFMAG, SELFMAG) == 0 ? FORMAT_CUBIN : FORMAT_PTX;
}

static int measure(const void *bytes, size_t *ret_size) {
    enum image_format format = format_of(bytes);
    if (format == FORMAT_FATBIN)
        *ret_size = fatbin_size(bytes);
    else if (format == FORMAT_CUBIN && ((const char *)bytes)[EI_CLASS] == ELFCLASS64)
        *ret_size = cubin_size(bytes);
    else if (token_is(token_at(bytes), ".version"))
        *ret_size = strlen(bytes) + 1;
    else
        return fail(OUTCOME_REFUSED, "a module image is not a cubin, a fatbin or PTX");
    return 0;
}

int image_locate(const void *loaded, const void **ret_bytes, size_t *ret_size) {
    if (has_magic(loaded, FATBIN_WRAPPER_MAGIC)) {
        const struct fatbin_wrapper *wrapper = loaded;
        if (wrapper->version != 1 && wrapper->version != 2)
            return fail(OUTCOME_REFUSED, "a fatbin's wrapper has the unknown version %u",
                        wrapper->version);
        if (!wrapper->fatbin)
            return fail(OUTCOME_REFUSED, "a fatbin's wrapper holds no linked code");
        loaded = wrapper->fatbin;
    }
    TRY(measure(loaded, ret_size));
    *ret_bytes = loaded;
    return 0;
}

static bool may_have_code(const void *fatbin, unsigned capability) {
    if (!fatbin || format_of(fatbin) != FORMAT_FATBIN)
        return fatbin != NULL;
    struct image_source source = source_in_memory(fatbin, fatbin_size(fatbin));
    return fatbin_has_code(&source, capability) != 0;
}

bool image_is_linked_at_load(const void *loaded, unsigned capability) {
    const struct fatbin_wrapper *wrapper = loaded;
    if (!has_magic(loaded, FATBIN_WRAPPER_MAGIC) || wrapper->version != 2 ||
        may_have_code(wrapper->fatbin, capability))
        return false;
    for (const void *const *part = wrapper->unlinked; part && *part; part++)
        if (may_have_code(*part, capability))
            return true;
    return false;
}

int image_visit_code(const struct image_source *source, unsigned capability, code_visitor *visit,
                     void *context) {
    char magic[sizeof(uint32_t)];
    TRY(bounded_read(source, 0, sizeof magic, magic));
    enum image_format format = format_of(magic);
    return format == FORMAT_FATBIN ? fatbin_visit_code(source, capability, visit, context)
                                   : visit(format, source, context);
}
