/* The one form in which tags are compared. */
#pragma once

#include "common/store/store.h"

/* Trims white space, and composes the rest (NFC) if it is UTF-8. If that does not fit, returns
 * false and leaves `ret_tag` alone. `text` may be `ret_tag`. */
bool tag_normalize(const char *text, char ret_tag[SNAPSHOT_TAG_SIZE]);
