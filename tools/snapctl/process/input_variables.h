/* Which environment variables are a program's inputs. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* Those that differ between instances by nature, gpusnap's own, and any that match one of the
 * patterns in `ignored`. */
bool variable_is_ignored(const char *name, const json_t *ignored);

/* Whether it names where software is installed or sought, rather than a folder of data. */
bool variable_is_place(const char *name);

/* The value without the entries that lead to gpusnap, which the caller frees; NULL if it has no
 * others, or shows that the variable is the instance's, as a service's address does. */
char *variable_own_value(const char *name, const char *value);
