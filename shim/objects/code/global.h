/* Variables in a module's global and constant memory. */
#pragma once

#include "common/module/image.h"
#include "shim/objects/object.h"

/* Logs the globals that the symbols name, including those that the host never looked up. */
int globals_discover(struct object *module, const struct image_symbols *symbols);
