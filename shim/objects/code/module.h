/* Modules, libraries, and a library's module in each context. */
#pragma once

#include "shim/objects/object.h"

/* Finds a module of either sort, or a library, in which the program is looking something up, and
 * marks it as used. One that we do not know rules snapshots out, and gives NULL. */
struct object *module_in_use(const void *handle, const char *call);

/* The library's module in the current context, which this may load. */
CUresult library_module(struct object *library, struct object **ret_module);

/* Holds the image of a torn-down module in memory, so that its replay needs no store. */
int module_keep_image(struct object *object, struct snapshot *snapshot);
