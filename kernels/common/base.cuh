// Integer types, bit casts and scalar conversions, in place of the toolkit's headers.
#pragma once

#include "common/types.h"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#if __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }

DEVICE float bf16_to_float(u32 bits) { return as_float(bits << 16); }

DEVICE float f16_to_float(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

// Two values rounded to nearest even, `low` in the low half.
DEVICE u32 pack_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    u32 a = low != low ? 0x7FFF0000 : as_bits(low) + 0x7FFF + (as_bits(low) >> 16 & 1);
    u32 b = high != high ? 0x7FFF0000 : as_bits(high) + 0x7FFF + (as_bits(high) >> 16 & 1);
    return __byte_perm(a, b, 0x7632);
#endif
}

DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
#endif
    return pair;
}

// `format` is FORMAT_F32, FORMAT_BF16 or FORMAT_F16.
DEVICE float widen_float(u32 bits, int format) {
    if (format == FORMAT_F32)
        return as_float(bits);
    return format == FORMAT_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

DEVICE float load_float(const void *array, i64 index, int format) {
    if (format == FORMAT_F32)
        return ((const float *)array)[index];
    return widen_float(((const u16 *)array)[index], format);
}

DEVICE float e2m1_to_float(u32 code) {
    return as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f;
}

DEVICE float e4m3_to_float(u32 code) {
    if ((code & 0x7F) == 0x7F)
        return as_float(0x7FC00000);
    return as_float((code & 0x80) << 24 | (code & 0x7F) << 20) * 0x1p120f;
}

DEVICE float e8m0_to_float(u32 code) {
    return as_float(code == 0 ? 0x00400000 : code == 255 ? 0x7FC00000 : code << 23);
}

// Unlike __byte_perm, it spends no instruction on masking a selector's top bit, which replicates
// the chosen byte's sign.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

DEVICE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// The same value, which ptxas now keeps in a register and does not work out again in loops.
DEVICE u32 kept(u32 value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

DEVICE void copy_16_bytes(u8 *to_shared, const u8 *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to_shared)),
                 "l"(from)
                 : "memory");
#else
    *(uint4 *)to_shared = *(const uint4 *)from;
#endif
}

// Four matrices of 8 rows by 16 bytes. Each lane gives the shared address of one row.
DEVICE void load_matrices(u32 b[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address)
                 : "memory");
}

// Into L2. The address and the size are multiples of 16.
DEVICE void prefetch_bytes(const u8 *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Programmatic dependent launch. Every kernel that may be launched that way waits before it reads
// its input or writes anything. Both do nothing in an ordinary launch.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
