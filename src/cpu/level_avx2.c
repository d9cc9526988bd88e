/* AVX2 with FMA and F16C. */
#include "cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "cpu/simd/dot_in_shorts.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/stream.h"
#include "cpu/simd/tiles.h"

INLINE vint load_u8(const uint8_t *at) {
    return (vint)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)at));
}

INLINE vint load_u16(const uint8_t *at) {
    return (vint)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at));
}

INLINE vfloat load_f16(const uint8_t *at) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)at));
}

INLINE void store_f16(uint8_t *at, vfloat values) {
    _mm_storeu_si128((void *)at, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat lesser(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vfloat greater(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }

INLINE bool any_bits(vint value) { return !_mm256_testz_si256((__m256i)value, (__m256i)value); }

INLINE vbits look_up_bytes(byte_table table, vbits indices) {
    return (vbits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table),
                                      (__m256i)indices);
}

/* Four words of entries for the lanes from `lane`. Loads that insert beat AVX2's gathers. */
INLINE __m128 load_four_words(const uint32_t *table, int count, const uint16_t *indices, int lane) {
    const uint16_t *at = indices + 2 * lane;
    if (count == 2)
        return _mm_loadh_pi((__m128)_mm_loadl_epi64((const void *)&table[2 * (size_t)at[0]]),
                            (const void *)&table[2 * (size_t)at[2]]);
    __m128i words = _mm_cvtsi32_si128((int)table[at[0]]);
    words = _mm_insert_epi32(words, (int)table[at[2]], 1);
    words = _mm_insert_epi32(words, (int)table[at[4]], 2);
    return (__m128)_mm_insert_epi32(words, (int)table[at[6]], 3);
}

INLINE void load_entries(const uint32_t *table, int count, const uint16_t *indices, vbits *words) {
    __m256 loaded[2];
    UNROLLED (int i = 0; i < count; i++)
        loaded[i] = _mm256_set_m128(load_four_words(table, count, indices, 4 + 2 * i),
                                    load_four_words(table, count, indices, 2 * i));
    words[0] = (vbits)(count == 1 ? loaded[0] : _mm256_shuffle_ps(loaded[0], loaded[1], 0x88));
    if (count == 2)
        words[1] = (vbits)_mm256_shuffle_ps(loaded[0], loaded[1], 0xDD);
}

INLINE vbits negate_bytes(vbits bytes, vbits signs) {
    return (vbits)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
}

INLINE vshort multiply_byte_pairs(vbits w, vbits x) {
    return (vshort)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}

INLINE vbits pinned(vbits value) {
    __asm__("" : "+x"(value));
    return value;
}

INLINE vint multiply_short(vint a, int32_t b) {
    return (vint)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi32(b));
}

const cpu_kernels avx2_kernels = KERNELS;
#endif
