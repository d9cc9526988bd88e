/* A grid's codes with 16 lanes, which look up all of their entries at once. */
#ifndef NIB_SIMD_GRID_PERMUTATIONS_H
#define NIB_SIMD_GRID_PERMUTATIONS_H

#include "cpu/simd/verbatim.h"
#include "tables/grids.h"

/* The fields for `col` and for the columns after it, one in each half of a lane. */
INLINE vbits read_two_fields(kernel_shape shape, verbatim_block block, bit_fields fields,
                             unsigned col, int place) {
    uint32_t mask = ((1U << fields.width) - 1) << place;
    int apart = (int)field_at(fields, fields.cols) - fields.at;
    vbits both = shifted_field(shape, block, fields, col);
    return (both << place & mask) | (both << (16 - apart + place) & mask << 16);
}

/* The ranks of a block's columns, as octets. */
INLINE void read_ranks(kernel_shape shape, const vbits *pairs, vbits octets[OCTETS]) {
    int cols = row_of(shape)->gguf.grid.low.cols, count = entry_vectors(shape);
    UNROLLED (int i = 0; i < count; i++) {
        vbits pair = pairs[i];
        if (cols == 4) {
            vbits swapped = (pair >> 12 ^ pair) & 0xF0F0;
            octets[i] = pair ^ swapped ^ swapped << 12;
        } else {
            octets[2 * i] = (pair & 0x3333) | (pair << 14 & 0x33330000);
            octets[2 * i + 1] = (pair >> 16 & 0x3333) | (pair >> 2 & 0x33330000);
        }
    }
}

INLINE void read_grid_codes(kernel_shape shape, verbatim_block block, vbits quads[QUADS]) {
    const grid_layout *grid = &row_of(shape)->gguf.grid;
    int count = entry_vectors(shape);
    vbits pairs[OCTETS], octets[OCTETS];
    UNROLLED (int i = 0; i < count; i++) {
        unsigned col = 2 * i * grid->low.cols;
        pairs[i] = read_two_fields(shape, block, grid->low, col, 0);
        if (grid->high.width)
            pairs[i] |= read_two_fields(shape, block, grid->high, col, grid->low.width);
    }
    look_up_entries(GRIDS[grid->kind].entries, grid->low.width + grid->high.width, pairs, count);
    read_ranks(shape, pairs, octets);
    UNROLLED (unsigned i = 0; i < OCTETS; i++) {
        vbits codes = octets[i] | read_signs(shape, block, i);
        quads[2 * i] = codes & 0x0F0F0F0F;
        quads[2 * i + 1] = codes >> 4 & 0x0F0F0F0F;
    }
}

#endif
