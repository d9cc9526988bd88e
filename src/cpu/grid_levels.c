#include "cpu/grid_levels.h"

#include "format/format.h"

#include <pthread.h>

_Alignas(64) uint32_t cpu_grid_levels[NIB_COUNT(GRIDS)][MAX_GRID_QUADS];

static void expand_grid(const gguf_layout *layout) {
    const grid_layout *grid = &layout->grid;
    int cols = grid->low.cols, rank_bits = 16 / cols;
    uint8_t *to = (uint8_t *)cpu_grid_levels[grid->kind];
    for (int index = 0; index < 1 << (grid->low.width + grid->high.width); index++)
        for (int col = 0; col < cols; col++) {
            int rank = GRIDS[grid->kind].entries[index] >> (col % 2 * 8 + col / 2 * rank_bits);
            *to++ = (uint8_t)CODEBOOKS[layout->codebook][rank & ((1 << rank_bits) - 1)];
        }
}

static void expand_grids(void) {
    for (int format = 0; format < NIB_COUNT(FORMATS); format++)
        if (FORMATS[format].gguf.grid.kind)
            expand_grid(&FORMATS[format].gguf);
}

void cpu_fill_grid_levels(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, expand_grids);
}
