/* The GGUF types that stay verbatim, decoded to octets: 8 codes of 4 bits in each lane, in the
 * order of a grid's entries (tables/grids.h). */
#ifndef NIB_SIMD_VERBATIM_H
#define NIB_SIMD_VERBATIM_H

#include "cpu/simd/shapes.h"
#include "tables/grids.h"

/* A vector's view of a GGUF block, and the column at which one of its blocks of 32 starts. */
typedef struct verbatim_block {
    const uint8_t *lines;
    unsigned col;
} verbatim_block;

INLINE verbatim_block verbatim_at(const cpu_packing *p, kernel_shape shape, panel_lanes w,
                                  uint64_t block) {
    unsigned blocks = row_of(shape)->block / BLOCK, lines = row_of(shape)->gguf.bytes / 4;
    return (verbatim_block){w.panel + p->codes_offset + block / blocks * lines * LINE + 4 * w.lane,
                            block % blocks * BLOCK};
}

/* The field for column `col` of the 32, with other bits above it. Only the first field's place is
 * found at run time, so that fields share a load and a shift. */
INLINE vbits shifted_field(kernel_shape shape, verbatim_block block, bit_fields fields,
                           unsigned col) {
    unsigned first = field_at(fields, block.col) - 8 * words_at(&row_of(shape)->gguf);
    unsigned further = field_at(fields, col) - fields.at;
    return load(block.lines + (first / 32 + further / 32) * LINE) >> first % 32 >> further % 32;
}

INLINE vbits read_bit_field(kernel_shape shape, verbatim_block block, bit_fields fields,
                            unsigned col) {
    return shifted_field(shape, block, fields, col) & ((1U << fields.width) - 1);
}

INLINE vfloat read_scattered_d(kernel_shape shape, verbatim_block block) {
    bit_fields nibbles = row_of(shape)->gguf.grid.scattered_d;
    vbits d = {0};
    block.col = 0;
    UNROLLED (int i = 0; i < 4; i++)
        d |= read_bit_field(shape, block, nibbles, i * nibbles.cols) << 4 * i;
    return decode_f16(d);
}

INLINE vfloat read_grid_scale(kernel_shape shape, verbatim_block block, const uint8_t *d,
                              int part) {
    const grid_layout *grid = &row_of(shape)->gguf.grid;
    vint field = (vint)read_bit_field(shape, block, grid->scales, part * BLOCK / 2);
    return (grid->scattered_d.width ? read_scattered_d(shape, block) : load_f16(d)) *
           to_float(2 * field + 1);
}

INLINE vbits read_entry(kernel_shape shape, verbatim_block block, unsigned col) {
    const grid_layout *grid = &row_of(shape)->gguf.grid;
    vbits index = read_bit_field(shape, block, grid->low, col);
    if (grid->high.width)
        index |= read_bit_field(shape, block, grid->high, col) << grid->low.width;
    return gather(GRIDS[grid->kind].entries, index);
}

/* In the top bit of each nibble. Copies of seven bits, 7 apart, bring each bit to its nibble with
 * no carries. A second multiplication sums the nibbles into the last, whose low bit is the parity.
 */
INLINE vbits read_signs(kernel_shape shape, verbatim_block block, unsigned col) {
    const uint32_t tops = 0x88888888, last = 0x80000000;
    bit_fields signs = row_of(shape)->gguf.grid.signs;
    vbits field = shifted_field(shape, block, signs, col);
    if (signs.width == 1)
        return (vbits)((vint)(field << 31) >> 31) & tops;
    vbits seven = (field & 127) * (0x00204081 << 3) & tops;
    return seven | ((signs.width == 8 ? field << 24 : seven * 0x11111111) & last);
}

/* Four columns' codes, one in each byte. Each byte is multiplied in the top of a 16-bit half. */
INLINE vbits read_trit_quad(verbatim_block block, unsigned col) {
    trit_place place = trit_of(block.col + col);
    vhalves bytes = (vhalves)load(block.lines + place.byte / 4 * LINE);
    vhalves even = (bytes << 8) * (uint16_t)place.power >> 8;
    vhalves odd = (bytes & 0xFF00) * (uint16_t)place.power >> 8;
    return (vbits)(even * 3 >> 8 | (odd * 3 & 0xFF00));
}

INLINE vbits read_octet(kernel_shape shape, verbatim_block block, unsigned octet) {
    unsigned col = 8 * octet;
    if (row_of(shape)->gguf.has_trits)
        return read_trit_quad(block, col) | read_trit_quad(block, col + 4) << 4;
    vbits codes = read_entry(shape, block, col) | read_signs(shape, block, col);
    return row_of(shape)->gguf.grid.low.cols == 8 ? codes
                                                  : codes | read_entry(shape, block, col + 4) << 4;
}

#endif
