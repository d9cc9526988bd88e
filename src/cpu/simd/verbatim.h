/* The fields of the GGUF types that stay verbatim. An octet is eight columns in one lane, with one
 * quad in its low nibbles and the next in its high ones. */
#ifndef NIB_SIMD_VERBATIM_H
#define NIB_SIMD_VERBATIM_H

#include "cpu/simd/shapes.h"

/* The columns of GGUF's K-quants, and of every verbatim type. */
enum { LARGE_BLOCK = 256 };

enum { QUADS = BLOCK / 4, OCTETS = BLOCK / 8 };

/* GCC would multiply by a constant in several shifts and additions, which is slower. */
INLINE uint32_t hidden(uint32_t factor) {
    __asm__("" : "+r"(factor));
    return factor;
}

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

/* The vectors that a block's indices or entries take, at two to a lane. */
INLINE int entry_vectors(kernel_shape shape) {
    return BLOCK / row_of(shape)->gguf.grid.low.cols / 2;
}

/* In the top bit of each nibble. Copies of seven bits, 7 apart, bring each bit to its nibble with
 * no carries. A second multiplication sums the nibbles into the last, whose low bit is the parity.
 */
INLINE vbits read_signs(kernel_shape shape, verbatim_block block, unsigned octet) {
    const uint32_t tops = 0x88888888;
    bit_fields signs = row_of(shape)->gguf.grid.signs;
    if (signs.width == 8) /* see interleave_signs */
        return shifted_field(shape, block, signs, 0) << (3 - octet) & tops;
    vbits field = shifted_field(shape, block, signs, 8 * octet);
    if (signs.width == 1)
        return (vbits)((vint)(field << 31) >> 31) & tops;
    vbits seven = (field & 127) * hidden(0x00204081 << 3) & tops;
    return seven | (seven * hidden(0x11111111) & 0x80000000);
}

/* What narrow vectors read of a block ahead of its products. */
typedef union early_codes {
    uint16_t indices[OCTETS][2 * LANES]; /* of a grid's entries, two to a lane */
    vbits quads[QUADS];                  /* of trits */
} early_codes;

#endif
