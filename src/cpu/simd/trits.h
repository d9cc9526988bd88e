/* TQ1_0's codes, from their digits in base 3. */
#ifndef NIB_SIMD_TRITS_H
#define NIB_SIMD_TRITS_H

#include "cpu/simd/verbatim.h"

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

/* Whether whole GGUF blocks are decoded ahead of their products, which takes no multiplications. */
INLINE bool reads_trits_early(kernel_shape shape) {
    return LANES == 8 && !shape.for_tiles && row_of(shape)->gguf.has_trits;
}

/* A byte is tripled from each power to the next, and its code is the third of the range that it is
 * then in. Its top bit is flipped for the signed comparisons, which tripling does not disturb. */
INLINE void read_trits(verbatim_block block, early_codes to[LARGE_BLOCK / BLOCK]) {
    const vsigned_bytes third = (vsigned_bytes)pinned((vbits)((vbytes){0} + (256 / 3 ^ 128)));
    const vsigned_bytes two_thirds = (vsigned_bytes)pinned((vbits)((vbytes){0} + (512 / 3 ^ 128)));
    vbytes lines[LARGE_BLOCK / 16];
    UNROLLED (unsigned index = 0; index < LARGE_BLOCK / BLOCK; index++)
        UNROLLED (unsigned quad = 0; quad < QUADS; quad++) {
            trit_place place = trit_of(index * BLOCK + 4 * quad);
            vbytes *bytes = &lines[place.byte / 4];
            *bytes = place.power == 1 ? (vbytes)load(block.lines + place.byte / 4 * LINE) ^ 128
                                      : (vbytes)pinned((vbits)(*bytes + *bytes)) + *bytes;
            vbytes is_one_up = (vbytes)pinned((vbits)((vsigned_bytes)*bytes > third));
            vbytes is_two_up = (vbytes)pinned((vbits)((vsigned_bytes)*bytes > two_thirds));
            to[index].quads[quad] = (vbits) - (is_one_up + is_two_up);
        }
}

#endif
