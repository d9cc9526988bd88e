// Output on its way to TMA. A panel is [token][the outputs of 64 channels], swizzled.
#pragma once

#include "common/epilogue.cuh"

constexpr int PANEL_ROW_BYTES = IS_GATED ? 64 : 128, ROW_VECTORS = PANEL_ROW_BYTES / 16;

// Of a token's `vector`th 16 bytes.
DEVICE u32 panel_offset(u32 token, u32 vector) {
    return token * PANEL_ROW_BYTES + 16 * (vector ^ token * ROW_VECTORS / 8 % ROW_VECTORS);
}

// Stores the tokens from `first` to `end` with ordinary instructions, as one of `threads`.
DEVICE void copy_panel_rows(const gemm_args &args, const u8 *panel, u8 *const *y_rows, u32 channel,
                            int first, int end, u32 thread, u32 threads) {
    u32 vector = thread % ROW_VECTORS;
    channel += vector * (64 / ROW_VECTORS);
    if (channel >= args.n)
        return;
    NO_UNROLL for (int token = first + thread / ROW_VECTORS; token < end;
                   token += threads / ROW_VECTORS) {
        *(uint4 *)(y_rows[token] + (IS_GATED ? 1ull : 2ull) * channel) =
            *(const uint4 *)(panel + panel_offset(token, vector));
    }
}
