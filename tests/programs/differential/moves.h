/* Each family of moves keeps its objects in a few places, and picks a place and a move by dice. */
#pragma once

#include "../harness/gpu.h"

#define PLACES 6

extern CUcontext context;
extern CUmodule module;
extern unsigned moves_made;

size_t below(size_t limit);

void move_basics(void);
void move_graphs(void);
void move_pools(void);
