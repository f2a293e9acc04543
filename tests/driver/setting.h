/* Settings come from the file that SIMCUDA_HOST_FILE names, or else from the environment. */
#pragma once

#include "tests/driver/core.h"

/* Returns a copy to free, or NULL if the setting is unset or empty. */
char *setting_text(const char *name);
uint64_t setting_number(const char *name, uint64_t otherwise, uint64_t most);

/* A mistyped setting must not pass for a test of something else, so it ends the process. */
_Noreturn void setting_reject(const char *name, const char *value);
