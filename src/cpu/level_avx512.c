/* AVX-512 with VNNI. The one BF16 instruction is written out, so that two levels share this. */
#include "cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#include "cpu/simd/epilogue.h"
#include "cpu/simd/product.h"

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

INLINE vbits look_up_bytes(const uint8_t table[16], vbits indices) {
    __m512i repeated = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vbits)_mm512_shuffle_epi8(repeated, (__m512i)indices);
}

INLINE vint dot_bytes(vint sum, const vbits w[DOT_WORDS], const int32_t x[DOT_WORDS], bool small) {
    (void)small;
    return (vint)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)*w, _mm512_set1_epi32(*x));
}

INLINE vint multiply_short(vint a, int32_t b) {
    return (vint)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi32(b));
}

INLINE vfloat dot_bf16(vfloat sum, vbits w, int32_t x) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(splat_int(x)));
    return sum;
}

INLINE vfloat look_up_floats(vfloat table, vbits indices) {
    return _mm512_permutexvar_ps((__m512i)indices, table);
}

INLINE vbits look_up_halves(vbits table, vbits indices) {
    return (vbits)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

INLINE vbits look_up_halves_in_two(vbits first, vbits second, vbits indices) {
    return (vbits)_mm512_permutex2var_epi16((__m512i)first, (__m512i)indices, (__m512i)second);
}

const cpu_kernels avx512_kernels = {convert, stream, tiles, finish, quantize_q8_1, sum_rows};
#endif
