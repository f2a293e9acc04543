/* Hands the call on to its namesake in another library, as cuDNN does. */
#include <dlfcn.h>

#include "namesake.h"

int cudnnCreate(void *library) {
    int (*next)(void *) = dlsym(library, "cudnnCreate");
    return next && next != cudnnCreate ? 100 + next(library) : 0;
}
