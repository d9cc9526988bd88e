// Decoding for tensor cores that apply block scales themselves. A step is 32 bytes of each row:
// register j holds row j % 2, and bytes 4t to 4t + 3 of half j / 2. X_GROUP columns share a scale.
#pragma once

static_assert(BYTE_PLACEMENT && CHUNK_K == 64 && !W_ZEROS, "not packed for a block-scaled route");

constexpr int STEP_K = OPERAND == OPERAND_FP4 ? 64 : 32;

// MX scales stay relative to their row's largest, and NVFP4's go back to their true size.
constexpr int DECODE_SHIFT = W_IS_MX ? MX_GAIN : W_FORMAT == FORMAT_NVFP4 ? -NVFP4_SHIFT : 0;

// Eight codes of up to three bits, one in each nibble, to E2M1.
DEVICE u32 int_to_e2m1(u32 codes) {
    constexpr u32 FIRST = W_BITS == 2 ? 0x2200AACC : 0xAACCDDEE, SECOND = 0x55442200;
    u32 low = permute(FIRST, SECOND, codes), high = permute(FIRST, SECOND, codes >> 16);
    return mask_or(permute(low, high, 0x6420), 0x0F0F0F0F, permute(low, high, 0x7531) & 0xF0F0F0F0);
}

// Lane t takes packed steps t / 2 and t / 2 + 2, from the packed lanes 2 (t % 2) and the next.
DEVICE void decode_fp4(const u8 *chunk, u32 lane, u32 a[4]) {
    u32 words[4], tops[2] = {}, first = lane / 4 * 4 + lane % 2 * 2, odd_step = lane % 4 / 2;
    load_vector<16>(words, chunk + (W_IS_E2M1 ? 16 * lane : word_offset(first, 0)));
    if (W_BITS == 3)
        load_vector<8>(tops, chunk + word_offset(first, 2));
    UNROLL for (int j = 0; j < 4; j++) {
        int row = j % 2, half = j / 2;
        if (W_IS_E2M1) {
            a[j] = permute(words[2 * half], words[2 * half + 1], row ? 0x7632 : 0x5410);
        } else {
            u32 low = permute(words[half], words[2 + half], odd_step ? 0x7531 : 0x6420) >> 2 * row;
            u32 top = permute(tops[0], tops[1], half ? 0x7531 : 0x6420) >> (4 * odd_step + row);
            a[j] =
                int_to_e2m1((low & 0x33333333) | (top & 0x01010101) << 2 | (top & 0x04040404) << 4);
        }
    }
}

// E2M1 is widened to E4M3, which holds it exactly.
DEVICE void decode_fp8(const u8 *chunk, u32 lane, u32 a[2][4]) {
    lane_weights w = load_weights(chunk, 0, offsets_of(0, lane));
    UNROLL for (int j = 0; j < 8; j++) {
        int row = j % 2;
        u32 x = w.words[W_IS_E2M1 ? j / 2 : j];
        u32 magnitudes = permute(0x3C383000, 0x4C484440, (x & 0x77777777) >> 16 * row);
        a[j / 4][j % 4] = W_IS_E2M1 ? mask_or(x << 4 * row, 0x80808080, magnitudes) : x;
    }
}

DEVICE void decode_chunk(const u8 *chunk, u32 lane, u32 a[64 / STEP_K][4]) {
    if constexpr (OPERAND == OPERAND_FP4)
        decode_fp4(chunk, lane, a[0]);
    else
        decode_fp8(chunk, lane, a);
}

// Two stored NVFP4 scales, one in each half, as two bytes of E4M3.
DEVICE u32 narrow_scales(u32 stored) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;"
        : "=h"(pair)
        : "r"((stored - twice(8 * NVFP4_SHIFT)) << 7));
    return pair;
}

// Four scales of row 2g + lane % 2, from this chunk on. Weights with no block scales get ones.
DEVICE u32 weight_scale_word(const u8 *chunk, u32 lane) {
    if (!W_GROUP)
        return X_GROUP == 16 ? 0x38383838 : 0x7F7F7F7F;
    const u8 *scales = chunk + scale_offset(lane / 4);
    u32 first = *(const u32 *)scales, second = *(const u32 *)(scales + (W_IS_MX ? CHUNK_BYTES : 4));
    if (W_IS_MX)
        return permute(first, second, lane % 2 ? 0x7531 : 0x6420) - 0x7F7F7F7F;
    u32 spread = lane % 2 ? 0x4341 : 0x4240;
    return narrow_scales(permute(first, 0, spread)) | narrow_scales(permute(second, 0, spread))
                                                          << 16;
}
