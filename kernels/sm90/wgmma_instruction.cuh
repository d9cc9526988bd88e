// The wgmma instruction: 64 rows, in registers or in shared memory, by 16 to 256 in shared memory.
#pragma once

#include "common/decode.cuh"

// Inline PTX needs its operands spelled out. SUMS_n and BIND_n name the sums of n tokens, and
// INPUTS_n the operands that follow them.
// clang-format off
#define BIND_8(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), \
                        c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_144 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_160 SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_176 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_192 SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_208 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUMS_224 SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_240 SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUMS_256 SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_16(c, d) BIND_8(c, d, 0)
#define BIND_32(c, d) BIND_16(c, d), BIND_8(c, d, 8)
#define BIND_48(c, d) BIND_32(c, d), BIND_8(c, d, 16)
#define BIND_64(c, d) BIND_48(c, d), BIND_8(c, d, 24)
#define BIND_80(c, d) BIND_64(c, d), BIND_8(c, d, 32)
#define BIND_96(c, d) BIND_80(c, d), BIND_8(c, d, 40)
#define BIND_112(c, d) BIND_96(c, d), BIND_8(c, d, 48)
#define BIND_128(c, d) BIND_112(c, d), BIND_8(c, d, 56)
#define BIND_144(c, d) BIND_128(c, d), BIND_8(c, d, 64)
#define BIND_160(c, d) BIND_144(c, d), BIND_8(c, d, 72)
#define BIND_176(c, d) BIND_160(c, d), BIND_8(c, d, 80)
#define BIND_192(c, d) BIND_176(c, d), BIND_8(c, d, 88)
#define BIND_208(c, d) BIND_192(c, d), BIND_8(c, d, 96)
#define BIND_224(c, d) BIND_208(c, d), BIND_8(c, d, 104)
#define BIND_240(c, d) BIND_224(c, d), BIND_8(c, d, 112)
#define BIND_256(c, d) BIND_240(c, d), BIND_8(c, d, 120)
#define INPUTS_16 "%13", "{%8, %9, %10, %11}, %12"
#define INPUTS_32 "%21", "{%16, %17, %18, %19}, %20"
#define INPUTS_48 "%29", "{%24, %25, %26, %27}, %28"
#define INPUTS_64 "%37", "{%32, %33, %34, %35}, %36"
#define INPUTS_80 "%45", "{%40, %41, %42, %43}, %44"
#define INPUTS_96 "%53", "{%48, %49, %50, %51}, %52"
#define INPUTS_112 "%61", "{%56, %57, %58, %59}, %60"
#define INPUTS_128 "%69", "{%64, %65, %66, %67}, %68"
#define INPUTS_144 "%77", "{%72, %73, %74, %75}, %76"
#define INPUTS_160 "%85", "{%80, %81, %82, %83}, %84"
#define INPUTS_176 "%93", "{%88, %89, %90, %91}, %92"
#define INPUTS_192 "%101", "{%96, %97, %98, %99}, %100"
#define INPUTS_208 "%109", "{%104, %105, %106, %107}, %108"
#define INPUTS_224 "%117", "{%112, %113, %114, %115}, %116"
#define INPUTS_240 "%125", "{%120, %121, %122, %123}, %124"
#define INPUTS_256 "%133", "{%128, %129, %130, %131}, %132"
#define SS_INPUTS_32 "%18", "%16, %17"
#define SS_INPUTS_64 "%34", "%32, %33"
#define SS_INPUTS_128 "%66", "%64, %65"
// clang-format on

#if OPERAND == OPERAND_BF16
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#elif OPERAND == OPERAND_F16
#define WGMMA_TYPES "k16.f32.f16.f16"
#elif OPERAND == OPERAND_S8
#define WGMMA_TYPES "k32.s32.s8.s8"
#elif OPERAND == OPERAND_E5M2
#define WGMMA_TYPES "k32.f32.e5m2.e5m2"
#elif W_FORMAT == FORMAT_MXFP4
#define WGMMA_TYPES "k32.f32.e5m2.e4m3"
#else
#define WGMMA_TYPES "k32.f32.e4m3.e4m3"
#endif

#if OPERAND == OPERAND_S8
typedef int wgmma_sum;
#define SUM_REGISTER "+r"
#define WGMMA_FLAGS ""
#else
typedef float wgmma_sum;
#define SUM_REGISTER "+f"
#if OPERAND_BYTES(OPERAND) == 2
#define WGMMA_FLAGS ", 1, 1, 0"
#else
#define WGMMA_FLAGS ", 1, 1"
#endif
#endif

#define WGMMA_TEXT(n, sums, accumulate, inputs)                                                    \
    "{.reg .pred p; setp.ne.b32 p, " accumulate ", 0;"                                             \
    "wgmma.mma_async.sync.aligned.m64n" #n WGMMA_TYPES " {" sums "}, " inputs ", p" WGMMA_FLAGS    \
    ";}"
#define WGMMA_EXPAND(...) WGMMA_TEXT(__VA_ARGS__)
#define WGMMA(n)                                                                                   \
    if constexpr (TOKENS == n)                                                                     \
    asm volatile(WGMMA_EXPAND(n, SUMS_##n, INPUTS_##n)                                             \
                 : BIND_##n(SUM_REGISTER, sums)                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(accumulate))

#define WGMMA_SS(n)                                                                                \
    if constexpr (N == n)                                                                          \
    asm volatile(WGMMA_EXPAND(n, SUMS_##n, SS_INPUTS_##n)                                          \
                 : BIND_##n(SUM_REGISTER, sums)                                                    \
                 : "l"(a), "l"(b), "r"(accumulate))

// Descriptors of an operand in shared memory, from the address of its first column over 16. It is
// rows of 128 swizzled bytes; or plain core matrices, 128 bytes apart along K and 512 along N.
DEVICE u64 swizzled_rows(u32 start) { return 1ull << 62 | 1024ull / 16 << 32 | start; }
DEVICE u64 core_matrices(u32 start) { return 512ull / 16 << 32 | start + (128 / 16 << 16); }

template <int N> DEVICE void wgmma_ss(wgmma_sum *sums, u64 a, u64 b, int accumulate) {
    WGMMA_SS(32);
    WGMMA_SS(64);
    WGMMA_SS(128);
}

template <int TOKENS>
DEVICE void wgmma(wgmma_sum *sums, const u32 a[4], u32 tokens_over_16, int accumulate) {
    u64 descriptor = swizzled_rows(tokens_over_16);
    WGMMA(16);
    WGMMA(32);
    WGMMA(48);
    WGMMA(64);
    WGMMA(80);
    WGMMA(96);
    WGMMA(112);
    WGMMA(128);
    WGMMA(144);
    WGMMA(160);
    WGMMA(176);
    WGMMA(192);
    WGMMA(208);
    WGMMA(224);
    WGMMA(240);
    WGMMA(256);
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// These keep the compiler from moving a register's uses across a fence or a wait.
DEVICE void pin(u32 &value) { asm volatile("" : "+r"(value)); }
DEVICE void pin(wgmma_sum &value) { asm volatile("" : SUM_REGISTER(value)); }
