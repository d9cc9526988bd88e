/* dot_bytes for the levels that have no four-byte dot product. */
#ifndef NIB_SIMD_DOT_IN_SHORTS_H
#define NIB_SIMD_DOT_IN_SHORTS_H

#include "cpu/simd/vector.h"

INLINE vint dot_field(const vbits *w, const int32_t *x, int bits, int shift, uint32_t mask) {
    int run = words_in_a_short(bits);
    vint total = {0};
    UNROLLED (int first = 0; first < DOT_WORDS; first += run) {
        vshort sum = {0};
        UNROLLED (int i = first; i < first + run; i++)
            sum += multiply_byte_pairs(w[i] >> shift & mask, (vbits)splat_int(x[i]));
        total += multiply_short((vint)sum, 0x10001 << shift);
    }
    return total;
}

/* Whole bytes go a nibble at a time. */
INLINE vint dot_bytes(vint sum, const vbits w[DOT_WORDS], const int32_t x[DOT_WORDS], int bits) {
    return bits < 8 ? sum + dot_field(w, x, bits, 0, UINT32_MAX)
                    : sum + dot_field(w, x, SMALL_CODE_BITS, 0, 0x0F0F0F0F) +
                          dot_field(w, x, SMALL_CODE_BITS, 4, 0x0F0F0F0F);
}

#endif
