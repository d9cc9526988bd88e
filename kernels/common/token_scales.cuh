// Block scales of activations, from the standard form into a stage: [word][128 tokens][512 bytes].
// A word is four neighbouring scales of one row, and 512 bytes are cuBLAS's 128 x 4 tile.
#pragma once

#include "common/copies.cuh"
#include "common/tiles.cuh"

constexpr int SCALE_WORDS = BLOCK_K / (4 * X_GROUP), TOKEN_BLOCKS = (BLOCK_M + 127) / 128;
constexpr int TOKEN_SCALE_BYTES = SCALE_WORDS * TOKEN_BLOCKS * 512;

DEVICE u32 scale_place(u32 row) { return row / 128 * 512 + row % 32 * 16 + row % 128 / 32 * 4; }

DEVICE u32 token_scale_place(u32 token, u32 word) {
    return word * TOKEN_BLOCKS * 512 + scale_place(token);
}

DEVICE const u8 *scales_of_row(const gemm_args &args, u32 row) {
    u32 in_tile = args.x_scales_tiled ? row % 128 : 0;
    return args.x_scales + (row - in_tile) * args.x_scale_stride + scale_place(in_tile);
}

// Scales past K become zero bytes, since padding may hold NaN. Aligned rows go by cp.async.
DEVICE void copy_scale_word(u8 *to, const gemm_args &args, const u8 *row, int word) {
    int count = min(max((int)((u32)args.k / X_GROUP) - 4 * word, 0), 4);
    const u8 *from = row + (count ? (i64)word * (args.x_scales_tiled ? 512 : 4) : 0);
    if (args.x_scales_aligned) {
        copy_word(to, from, count);
        return;
    }
    u32 scales = 0;
    UNROLL for (int i = 0; i < 4; i++) { scales |= i < count ? from[i] << 8 * i : 0; }
    store_word(to, scales);
}
