/* What the use of the driver's private tables rules out, beyond its obstacle. */
#pragma once

#include "shim/core/blockers.h"

void export_tables_describe(struct reasons *reasons);
