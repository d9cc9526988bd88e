/* dot_bytes for the levels that have no four-byte dot product. */
#ifndef NIB_SIMD_DOT_IN_SHORTS_H
#define NIB_SIMD_DOT_IN_SHORTS_H

#include "cpu/simd/vector.h"

typedef int16_t vshort __attribute__((vector_size(4 * LANES)));

/* Unsigned bytes of `w` times signed bytes of `x`, with each two neighbours added. */
INLINE vshort multiply_byte_pairs(vbits w, int32_t x);

/* Eight products of a code below 32 fit in 16 bits. Larger codes go a nibble at a time. */
INLINE vint dot_field(const vbits *w, const int32_t *x, int shift, uint32_t mask) {
    vshort sum = {0};
    UNROLLED (int i = 0; i < DOT_WORDS; i++)
        sum += multiply_byte_pairs(w[i] >> shift & mask, x[i]);
    return multiply_short((vint)sum, 0x10001 << shift);
}

INLINE vint dot_bytes(vint sum, const vbits w[DOT_WORDS], const int32_t x[DOT_WORDS], bool small) {
    return small ? sum + dot_field(w, x, 0, UINT32_MAX)
                 : sum + dot_field(w, x, 0, 0x0F0F0F0F) + dot_field(w, x, 4, 0x0F0F0F0F);
}

#endif
