// What decoders build their operands from, four bytes at a time.
#pragma once

#include "common/packing.cuh"

// (x & mask) | other in one instruction, even when both of those are constants.
DEVICE u32 mask_or(u32 x, u32 mask, u32 other) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(x), "r"(mask), "r"(other));
    return result;
}

DEVICE u32 twice(u32 half) { return half * 0x10001; }

// PRMT takes only one constant, and ptxas would set up the other anew for each use. It keeps this
// in a register, since it cannot tell that blocks have one dimension.
DEVICE u32 in_register(u32 constant) {
    u32 zero;
    asm("mov.u32 %0, %%tid.y;" : "=r"(zero));
    return constant + zero;
}

// Shifts, masks and PRMT all take the same half-rate pipe, which is what limits these decoders. The
// next two move work to the multiplier's.
DEVICE u32 half_of(u32 x, int half) {
#if __CUDA_ARCH__ >= 800
    return half ? __dp2a_lo(x, 0x0100u, 0u) : x;
#else
    return x >> 16 * half;
#endif
}

// Adds `amount` to the bytes in which `mask` is 0xFF, none of which may overflow. Modulo 2^32, the
// mask times -0x01010101 has a 1 in each of those.
DEVICE u32 add_where(u32 bytes, u32 mask, int amount) {
    return bytes + mask * (amount * -0x01010101u);
}

// Those bytes become twice `centre` less themselves.
DEVICE u32 mirror_where(u32 bytes, u32 mask, int centre) {
    return add_where(bytes ^ mask, mask, 2 * centre - 255);
}

// With the type's zero added.
template <int CODE> constexpr u32 LEVEL = (u8)(CODEBOOKS[W.gguf.codebook][CODE] + W.zero);

template <int FIRST>
constexpr u32 CODEBOOK_WORD =
    LEVEL<FIRST> | LEVEL<FIRST + 1> << 8 | LEVEL<FIRST + 2> << 16 | LEVEL<FIRST + 3> << 24;
