/* A grid's levels with fewer than 16 lanes, each of which loads its own entries. The indices go
 * through memory, which takes so long that a whole chunk's are written first. */
#ifndef NIB_SIMD_GRID_LOADS_H
#define NIB_SIMD_GRID_LOADS_H

#include "cpu/grid_levels.h"
#include "cpu/simd/verbatim.h"

INLINE bool loads_entries(kernel_shape shape) {
    return LANES < 16 && row_of(shape)->gguf.grid.kind;
}

/* Indices that share a lane are this many entries apart, as the halves of a packed word are. */
INLINE unsigned pair_spacing(kernel_shape shape) { return 16 / row_of(shape)->gguf.grid.low.width; }

INLINE uint32_t mask_of_halves(bit_fields fields) { return 0x10001 * ((1U << fields.width) - 1); }

/* The high bits of the indices for `col` and for its partner, in their places. */
INLINE vbits read_high_bits(kernel_shape shape, verbatim_block block, unsigned col) {
    const grid_layout *grid = &row_of(shape)->gguf.grid;
    unsigned apart = field_at(grid->high, pair_spacing(shape) * grid->high.cols) - grid->high.at;
    vbits fields = shifted_field(shape, block, grid->high, 0);
    vbits halves = (fields & 0xFFFF) | (fields << (16 - apart) & 0xFFFF0000);
    int up = grid->low.width - (int)(field_at(grid->high, col) - grid->high.at);
    return (up < 0 ? halves >> -up : halves << up) & mask_of_halves(grid->high) << grid->low.width;
}

INLINE void read_indices(kernel_shape shape, verbatim_block block, early_codes *to) {
    const grid_layout *grid = &row_of(shape)->gguf.grid;
    unsigned spacing = pair_spacing(shape);
    UNROLLED (int i = 0; i < entry_vectors(shape); i++) {
        unsigned col = (i + i / spacing * spacing) * grid->low.cols;
        vbits pair = shifted_field(shape, block, grid->low, col) & mask_of_halves(grid->low);
        if (grid->high.width)
            pair |= read_high_bits(shape, block, col);
        store(to->indices[i], (vfloat)pair);
    }
}

/* For negate_bytes. A bit that is set below each sign keeps its byte from being 0. */
INLINE vbits read_quad_signs(kernel_shape shape, verbatim_block block, unsigned quad) {
    const uint32_t ones = 0x01010101;
    bit_fields signs = row_of(shape)->gguf.grid.signs;
    unsigned shift = quad % 2 ? 0 : 4;
    if (signs.width != 8)
        return (read_signs(shape, block, quad / 2) | ones) << shift;
    shift += 3 - quad / 2; /* see interleave_signs */
    vbits field = shifted_field(shape, block, signs, 0);
    return shift == 7 ? field << shift | ones : (field | ones) << shift;
}

/* Made unsigned. Where columns share a sign bit, it moves all of their levels by one step. */
INLINE vbits read_grid_levels(kernel_shape shape, verbatim_block block, const early_codes *early,
                              unsigned quad) {
    const gguf_layout *layout = &row_of(shape)->gguf;
    unsigned count = layout->grid.low.cols / 4, entry = quad / count, spacing = pair_spacing(shape);
    const uint16_t *pairs = early->indices[entry / (2 * spacing) * spacing + entry % spacing];
    vbits words[2];
    load_entries(cpu_grid_levels[layout->grid.kind], (int)count, pairs + entry / spacing % 2,
                 words);
    vbits levels = words[quad % count];
    uint8_t zero = (uint8_t)shape.form.zero;
    if (layout->grid.signs.width > 1)
        return (vbits)((vbytes)negate_bytes(levels, read_quad_signs(shape, block, quad)) + zero);
    vint sign = (vint)(shifted_field(shape, block, layout->grid.signs, quad / 2 * 8) << 31) >> 31;
    uint8_t step = (uint8_t)(CODEBOOKS[layout->codebook][8] - CODEBOOKS[layout->codebook][0]);
    return (vbits)((vbytes)levels + (((vbytes)sign & step) + zero));
}

#endif
