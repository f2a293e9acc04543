/* Functions, kernels, and their attributes. */
#pragma once

#include "shim/objects/object.h"

/* Logs every function of a module, for a caller that gets them by a private route. */
void functions_adopt(struct object *module);

/* to_program() for a graph node's function, which the driver may have taken from a kernel unseen.
 */
CUfunction function_to_program(CUfunction real, CUkernel real_kernel, CUcontext real_context);

struct parameter_sizes {
    uint16_t count;
    uint16_t sizes[]; /* a kernel takes less than 32 KiB in all */
};

/* Of a function or kernel. NULL if the driver cannot say. */
const struct parameter_sizes *function_learn_parameters(struct object *function);

static inline const struct parameter_sizes *function_parameter_sizes(struct object *function) {
    const struct parameter_sizes *known = function->extra;
    return known ? known : function_learn_parameters(function);
}

/* Loads the kernels that the program has asked for into the current context, ahead of their next
 * launch. Best effort: the driver would load them then. */
void kernels_warm_up(void);
