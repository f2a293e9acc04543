#include "common/store/tag.h"

#include <utf8proc.h>

#include "common/base/util.h"

#define NEXT_LINE 0x85

static bool is_white_space(utf8proc_int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == NEXT_LINE ||
           category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
           category == UTF8PROC_CATEGORY_ZP;
}

bool tag_normalize(const char *text, char ret_tag[SNAPSHOT_TAG_SIZE]) {
    AUTO_FREE utf8proc_uint8_t *composed = utf8proc_NFC((const utf8proc_uint8_t *)text);
    const utf8proc_uint8_t *bytes = composed ? composed : (const utf8proc_uint8_t *)text;
    size_t size = strlen((const char *)bytes), start = 0, end = 0;
    for (size_t at = 0, next; at < size; at = next) {
        utf8proc_int32_t character;
        utf8proc_ssize_t length =
            utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(size - at), &character);
        next = at + (size_t)MAX(length, 1);
        if (length > 0 && is_white_space(character))
            continue;
        start = end ? start : at;
        end = next;
    }
    if (end - start >= SNAPSHOT_TAG_SIZE)
        return false;
    memmove(ret_tag, bytes + start, end - start);
    ret_tag[end - start] = '\0';
    return true;
}
