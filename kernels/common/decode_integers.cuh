// Packed weights to small integers: the first step of most decoders, and all of the dot kernels'.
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

// The codes of element i and of those that lie beside it, one for each set bit of `ones`, over
// the bits of `base`.
DEVICE u32 gather_codes(const lane_weights &w, int step, int row, int i, u32 ones, u32 base) {
    int low = bit_position(step, row, i, 0), high = bit_position(step, row, i, W_BITS - HIGH_BITS);
    u32 codes = mask_or(w.words[low / 32] >> low % 32, ones * ((1 << LOW_BITS) - 1), base);
    if constexpr (HIGH_BITS == 0)
        return codes;
    u32 top = w.words[high / 32];
    int excess = high % 32 - LOW_BITS;
    return mask_or(excess < 0 ? top << -excess : top >> excess,
                   ones * ((1 << W_BITS) - (1 << LOW_BITS)), codes);
}

template <int CODE> constexpr u32 LEVEL = (u8)CODEBOOKS[W.gguf.codebook][CODE];

template <int FIRST>
constexpr u32 CODEBOOK_WORD =
    LEVEL<FIRST> | LEVEL<FIRST + 1> << 8 | LEVEL<FIRST + 2> << 16 | LEVEL<FIRST + 3> << 24;

// PRMT looks up eight bytes, so each half of the codebook is read, and a code's top bit chooses.
DEVICE u32 look_up_codebook(u32 x, int row) {
    u32 selectors = (x & 0x77777777) >> 16 * row;
    u32 halves = mask_or(x >> 1, 0x44444444, 0x32103210) >> 16 * row;
    return permute(permute(CODEBOOK_WORD<0>, CODEBOOK_WORD<4>, selectors),
                   permute(CODEBOOK_WORD<8>, CODEBOOK_WORD<12>, selectors), halves);
}

// Twice E2M1's values, which are integers.
DEVICE u32 look_up_doubled_e2m1(u32 x, int row) {
    u32 selectors = (x & 0x77777777) >> 16 * row, negative = permute(x << 4 * row, 0, 0xBA98);
    return (permute(0x03020100, 0x0C080604, selectors) & ~negative) |
           (permute(0xFDFEFF00, 0xF4F8FAFC, selectors) & negative);
}

// A step's four elements of one row as signed bytes, before any zero point. E2M1 and two or three
// bits need an 8-bit placement.
DEVICE u32 integer_bytes(const lane_weights &w, int step, int row) {
    if constexpr (W_BITS == 8)
        return w.words[2 * step + row];
    else if constexpr (W_HAS_CODEBOOK)
        return look_up_codebook(w.words[step], row);
    else if constexpr (W_IS_E2M1)
        return look_up_doubled_e2m1(w.words[step], row);
    else
        return gather_codes(w, step, row, 0, 0x01010101, 0);
}
