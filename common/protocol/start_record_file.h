/* `snapctl run` leaves the record of a program's start in a sealed memory file, which the program
 * inherits. So it outlasts an exec and a change of title, and is in every copy. */
#pragma once

#include <fcntl.h>

#define START_RECORD_NAME "gpusnap-start"
#define START_RECORD_FD 237 /* above those that scripts choose, and below any usual limit */
#define START_RECORD_SEALS (F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)
