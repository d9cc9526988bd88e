// Packed weights to A-operand registers of type OPERAND.
#pragma once

#include "common/packing.cuh"

// Unlike __byte_perm, keeps the top bit of a selector, which replicates the chosen byte's sign.
DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// (x & mask) | other in one instruction, even when both of those are constants.
DEVICE u32 mask_or(u32 x, u32 mask, u32 other) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(x), "r"(mask), "r"(other));
    return result;
}

DEVICE u32 twice(u32 half) { return half * 0x10001; }

#if OPERAND_IS_SCALED(OPERAND)
#include "common/decode_scaled.cuh"
#elif OPERAND_BYTES(OPERAND) == 2
#include "common/decode16.cuh"
#else
#include "common/decode8.cuh"
#endif
