/* The kernels on 512-bit vectors, with the primitives that every AVX-512 level has. */
#ifndef NIB_SIMD_AVX512_H
#define NIB_SIMD_AVX512_H

#include <immintrin.h>

#define LANES 16
#include "cpu/simd/epilogue.h"
#include "cpu/simd/stream.h"
#include "cpu/simd/tiles.h"

INLINE vint load_u8(const uint8_t *at) {
    return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)at));
}

INLINE vint load_u16(const uint8_t *at) {
    return (vint)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)at));
}

INLINE vfloat load_f16(const uint8_t *at) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)at));
}

INLINE void store_f16(uint8_t *at, vfloat values) {
    _mm256_storeu_si256((void *)at, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat lesser(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vfloat greater(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }

INLINE bool any_bits(vint value) { return _mm512_test_epi32_mask((__m512i)value, (__m512i)value); }

INLINE vbits look_up_bytes(byte_table table, vbits indices) {
    return (vbits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indices);
}

/* The high half of each lane is anything. */
INLINE vbits gather(const uint16_t *table, vbits indices) {
    return (vbits)_mm512_i32gather_epi32((__m512i)indices, table, 2);
}

/* A permutation covers 64 entries, and leaves the indices that its mask does not choose, so it can
 * be chained. Eight chains hide its latency: each vector has `ways` of them, which take the table's
 * sixty-fours in turn. */
INLINE void walk_table(const uint16_t *table, int bits, vbits *indices, int count) {
    int ways = 8 / count, levels = ways / 2, step = 64 * ways, size = 1 << bits;
    __m512i chains[8];
    UNROLLED (int i = 0; i < 8; i++)
        chains[i] = (__m512i)indices[i / ways];
    UNROLLED (int first = 0; first < size; first += step)
        UNROLLED (int i = 0; i < 8; i++) {
            const uint16_t *entries = table + first + 64 * (i % ways);
            vhalves start = (vhalves)indices[i / ways] & (uint16_t)-step;
            __mmask32 is_here =
                step == size
                    ? UINT32_MAX
                    : _mm512_cmpeq_epi16_mask((__m512i)start, _mm512_set1_epi16((short)first));
            chains[i] = _mm512_mask2_permutex2var_epi16((__m512i)load(entries), chains[i], is_here,
                                                        (__m512i)load(entries + 32));
        }
    UNROLLED (int level = 0; level < levels; level++)
        UNROLLED (int i = 0; i < 8; i += 2 << level) {
            __mmask32 is_later = _mm512_test_epi16_mask((__m512i)indices[i / ways],
                                                        _mm512_set1_epi16((short)(64 << level)));
            chains[i] = _mm512_mask_blend_epi16(is_later, chains[i], chains[i + (1 << level)]);
        }
    UNROLLED (int i = 0; i < count; i++)
        indices[i] = (vbits)chains[i * ways];
}

/* Permutations are faster than gathers up to 1,024 entries. */
INLINE void look_up_entries(const uint16_t *table, int bits, vbits *indices, int count) {
    if (bits <= 10) {
        walk_table(table, bits, indices, count);
        return;
    }
    UNROLLED (int i = 0; i < count; i++) {
        vbits low = gather(table, indices[i] & 0xFFFF), high = gather(table, indices[i] >> 16);
        indices[i] = (low & 0xFFFF) | high << 16;
    }
}

INLINE vint multiply_short(vint a, int32_t b) {
    return (vint)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi32(b));
}

INLINE vfloat look_up_floats(vfloat table, vbits indices) {
    return _mm512_permutexvar_ps((__m512i)indices, table);
}

#endif
