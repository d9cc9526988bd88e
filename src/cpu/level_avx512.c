/* AVX-512 with no VNNI, as on Skylake. */
#include "cpu/kernels.h"

#ifdef __x86_64__
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#include "cpu/simd/avx512.h"
#include "cpu/simd/dot_in_shorts.h"

INLINE vshort multiply_byte_pairs(vbits w, vbits x) {
    return (vshort)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
}

const cpu_kernels avx512_kernels = KERNELS;
#endif
