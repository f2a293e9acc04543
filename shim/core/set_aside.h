/* Keeps descriptors, of which the library may have thousands, out of the program's way. */
#pragma once

#include <stdbool.h>

/* All but the first few are moved above the soft limit, where the program does not miss them. False
 * if it stays, and they are scarce. */
bool descriptor_set_aside(int *fd);
