#include "namesake.h"

int cudnnCreate(void *library) {
    return library ? 23 : 0;
}
