/* The GGUF types that stay verbatim, decoded to quads of codes. A grid's come by way of octets,
 * which have one quad in their low nibbles and the next in their high ones. */
#ifndef NIB_SIMD_VERBATIM_H
#define NIB_SIMD_VERBATIM_H

#include "cpu/simd/shapes.h"
#include "tables/grids.h"

enum { OCTETS = BLOCK / 8 };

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

/* The fields for `col` and for the columns after it, one in each half of a lane. */
INLINE vbits read_two_fields(kernel_shape shape, verbatim_block block, bit_fields fields,
                             unsigned col, int place) {
    uint32_t mask = ((1U << fields.width) - 1) << place;
    int apart = (int)field_at(fields, fields.cols) - fields.at;
    vbits both = shifted_field(shape, block, fields, col);
    return (both << place & mask) | (both << (16 - apart + place) & mask << 16);
}

/* The vectors that a block's indices or entries take, at two to a lane. */
INLINE int entry_vectors(kernel_shape shape) {
    return BLOCK / row_of(shape)->gguf.grid.low.cols / 2;
}

/* The grid's entries for `blocks` blocks from `first`. */
INLINE void read_entries(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t first,
                         int blocks, vbits *entries) {
    const grid_layout *grid = &row_of(shape)->gguf.grid;
    int count = entry_vectors(shape);
    for (int b = 0; b < blocks; b++) {
        verbatim_block block = verbatim_at(p, shape, w, first + b);
        UNROLLED (int i = 0; i < count; i++) {
            unsigned col = 2 * i * grid->low.cols;
            vbits *pair = &entries[b * count + i];
            *pair = read_two_fields(shape, block, grid->low, col, 0);
            if (grid->high.width)
                *pair |= read_two_fields(shape, block, grid->high, col, grid->low.width);
        }
    }
    look_up_entries(GRIDS[grid->kind].entries, grid->low.width + grid->high.width, entries,
                    blocks * count);
}

/* A grid's entries for one vector's share of a chunk, where they are looked up early. */
typedef struct early_entries {
    int64_t first;
    vbits vectors[MAX_CHUNK_BLOCKS * OCTETS];
} early_entries;

/* Narrow vectors' look-ups go through memory. That takes so long that a processor cannot overlap
 * one block's with another's products, unless a whole chunk's come first. */
INLINE bool looks_up_early(kernel_shape shape) {
    return LANES < 16 && row_of(shape)->gguf.grid.kind;
}

INLINE void look_up_early(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t first,
                          int blocks, early_entries *early) {
    early->first = first;
    if (looks_up_early(shape))
        read_entries(p, shape, w, first, blocks, early->vectors);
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

/* Four columns' codes, one in each byte. Each byte is multiplied in the top of a 16-bit half. Along
 * 16 columns only the byte changes, or in the last 16 only the power, so one place is found. */
INLINE vbits read_trit_quad(verbatim_block block, unsigned col) {
    const unsigned last = 240, first = block.col + col / 16 * 16;
    trit_place place = trit_of(first), further = trit_of(last + col % 16);
    bool is_last = col >= 16 && first == last;
    uint16_t power = is_last ? further.power : place.power, three = hidden(3);
    vhalves bytes =
        (vhalves)load(block.lines + (place.byte / 4 + (is_last ? 0 : col % 16 / 4)) * LINE);
    vhalves even = bytes * power & 0xFF, odd = (bytes & 0xFF00) * power >> 8;
    return (vbits)(even * three >> 8 | (odd * three & 0xFF00));
}

INLINE void read_verbatim(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t index,
                          const early_entries *early, vbits quads[BLOCK / 4]) {
    verbatim_block block = verbatim_at(p, shape, w, index);
    if (row_of(shape)->gguf.has_trits) {
        UNROLLED (unsigned i = 0; i < BLOCK / 4; i++)
            quads[i] = read_trit_quad(block, 4 * i);
        return;
    }
    vbits own[OCTETS], octets[OCTETS];
    const vbits *entries = own;
    if (looks_up_early(shape))
        entries = early->vectors + (index - early->first) * entry_vectors(shape);
    else
        read_entries(p, shape, w, index, 1, own);
    read_ranks(shape, entries, octets);
    UNROLLED (unsigned i = 0; i < OCTETS; i++) {
        vbits codes = octets[i] | read_signs(shape, block, i);
        quads[2 * i] = codes & 0x0F0F0F0F;
        quads[2 * i + 1] = codes >> 4 & 0x0F0F0F0F;
    }
}

#endif
