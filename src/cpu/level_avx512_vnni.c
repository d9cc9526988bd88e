/* AVX-512 with VNNI. The one BF16 instruction is written out, so that two levels share this. */
#include "cpu/kernels.h"

#ifdef __x86_64__
#define HAS_VNNI 1
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")))
#include "cpu/simd/avx512.h"

INLINE vint dot_bytes(vint sum, const vbits w[DOT_WORDS], const int32_t x[DOT_WORDS], int bits) {
    (void)bits;
    return (vint)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)*w, _mm512_set1_epi32(*x));
}

INLINE vfloat dot_bf16(vfloat sum, vbits w, int32_t x) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(splat_int(x)));
    return sum;
}

INLINE vbits look_up_halves(vbits table, vbits indices) {
    return (vbits)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

INLINE vbits look_up_halves_in_two(vbits first, vbits second, vbits indices) {
    return (vbits)_mm512_permutex2var_epi16((__m512i)first, (__m512i)indices, (__m512i)second);
}

const cpu_kernels avx512_vnni_kernels = KERNELS;
#endif
