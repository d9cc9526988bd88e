/* The grids with a byte for each column, for the levels that load one entry at a time. */
#ifndef NIB_CPU_GRID_LEVELS_H
#define NIB_CPU_GRID_LEVELS_H

#include "base/base.h"
#include "tables/grids.h"

enum { MAX_GRID_QUADS = 2 * (NIB_COUNT(IQ1_S_GRID) - 1) };

/* By iq_grid. An entry is one or two quads of the codebook's levels, for a sign bit of 0. */
extern uint32_t cpu_grid_levels[NIB_COUNT(GRIDS)][MAX_GRID_QUADS];

/* Preparing an operation on a type with a grid calls it. Only the first call does any work. */
void cpu_fill_grid_levels(void);

#endif
