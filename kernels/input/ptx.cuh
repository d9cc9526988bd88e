// The instructions that the input and routing kernels need by name.
#pragma once

#include "common/base.cuh"

constexpr u32 ALL_LANES = 0xFFFFFFFF;
constexpr u32 MAGNITUDE = 0x7FFFFFFF;

// The larger magnitude, or NaN if either is. `largest` has no sign.
DEVICE float max_magnitude(float largest, float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
    return largest;
#else
    return as_float(max(as_bits(largest), as_bits(x) & MAGNITUDE));
#endif
}

DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    asm volatile("redux.sync.max.u32 %0, %0, 0xFFFFFFFF;" : "+r"(value));
#else
    UNROLL for (int step = 1; step < 32; step *= 2) {
        value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
#endif
    return value;
}

// Two E4M3 codes in the low 16 bits: nearest even, saturating, and 0x7F for NaN.
DEVICE u32 pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto encode = [](float x) -> u32 {
        float magnitude = fminf(fabsf(x), 448.0f);
        u32 binade = as_bits(fmaxf(magnitude, 0x1p-6f)) & 0x7F800000;
        // Adding 2^20 times the binade leaves the number of E4M3 steps in the low bits.
        u32 steps = as_bits(fmaf(as_float(binade), 0x1p20f, magnitude)) & 0x1F;
        u32 code = steps + (binade >> 20) - (121 << 3);
        return x != x ? 0x7F : code | (as_bits(x) >> 24 & 0x80);
    };
    return encode(low) | encode(high) << 8;
#endif
}

// Of the two E4M3 codes in the low 16 bits. It needs sm89.
DEVICE u32 e4m3_to_f16_pair(u32 pair) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)pair));
    return halves;
}

DEVICE void unpack_e4m3(u32 pair, float &low, float &high) {
#if __CUDA_ARCH__ >= 890
    u32 halves = e4m3_to_f16_pair(pair);
    low = f16_to_float(halves);
    high = f16_to_float(halves >> 16);
#else
    low = e4m3_to_float(pair & 0xFF);
    high = e4m3_to_float(pair >> 8 & 0xFF);
#endif
}
