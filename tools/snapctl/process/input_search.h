/* Finds the inputs that a command line and the environment name. */
#pragma once

#include <jansson.h>

/* Returns them as input_files.h has them. `variables` has the values of those that count, and the
 * object `programs` gets the path of each word that was found through PATH. */
json_t *inputs_search(char *const *words, json_t *variables, json_t *programs);
