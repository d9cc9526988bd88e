// What both main loops of wgmma.cu do with weights, tokens and sums.
#pragma once

#include "sm90/wgmma_output.cuh"

// Weights that need no decoding are operands as soon as they load, so they cannot load early.
constexpr bool LOADS_EARLY = W_BITS < OPERAND_BITS(OPERAND);

constexpr bool LANE_BLOCKS = W_LANE_BLOCKS && OPERAND_BYTES(OPERAND) == 1;

// The 8-bit tensor cores keep few bits, so their sums are added into FP32 totals now and then,
// which is also where scales of 128 columns apply.
#define PROMOTES (OPERAND_BYTES(OPERAND) == 1 || LATE_SCALES)
constexpr bool W_GROUP_SCALES = PROMOTES && W_FLOAT_SCALES;

static_assert(LOADED_BYTES + X_GROUP_SCALES * 4 * BLOCK_M <= STAGE_BYTES, "stage size");
static_assert(STAGE_BYTES % 1024 == 0, "stage alignment");
static_assert(!(W_GROUP_SCALES || X_GROUP_SCALES) || BLOCK_K == 128, "a stage is one scale group");

struct weight_reader : ring_reader {
    lane_offsets weights; // of the warp's first tile, in a stage
};

DEVICE weight_reader start_reading_weights(const gemm_args &args, int warp, int lane) {
    u32 weights = WEIGHTS_OFFSET + weight_tile_of(warp, 0) * TILE_BYTES;
    lane_offsets at =
        LANE_BLOCKS ? lane_block_offsets(lane, weights) : offsets_of(0, lane, weights);
    return {start_reading(args, lane), kept(at)};
}

DEVICE lane_weights weights_in(const weight_reader &reader, int stage, int i, int unit) {
    const u8 *chunks = stage_at(stage) + 4 * i * TILE_BYTES;
    return (LANE_BLOCKS ? load_lane_block : load_weights)(chunks, unit, reader.weights);
}

DEVICE void wait_for_stage(const weight_reader &reader) {
    barrier_wait(&header().ring.full[reader.cursor.stage], reader.cursor.parity);
}

// The shared address of a stage's tokens, and from there that of one step's columns, both over 16.
DEVICE u32 tokens_of(int stage) { return (shared_address(stage_at(stage)) & 0x3FFFF) / 16; }
DEVICE int offset_of(int step) { return (step / 4 * SLAB_BYTES + step % 4 * 32) / 16; }

// They come with a stage's first words.
DEVICE void keep_scales(u32 (&stored)[TILES][2], const lane_weights (&packed)[TILES]) {
    UNROLL for (int i = 0; W_GROUP_SCALES && i < 2 * TILES; i++) stored[i / 2][i % 2] =
        stored_scale(packed[i / 2], 0, i % 2);
}

template <int TOKENS> DEVICE void wait_for_sums(wgmma_sum (&sums)[TILES][SUMS]) {
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < TILES * TOKENS / 2; i++) pin(sums[i % TILES][i / TILES]);
}

template <int TOKENS>
DEVICE void promote(float (&totals)[TILES][SUMS], const wgmma_sum (&sums)[TILES][SUMS],
                    const u32 (&stored)[TILES][2], int stage, int lane) {
    const float2 *x_scales = (const float2 *)(stage_at(stage) + LOADED_BYTES) + lane % 4;
    UNROLL for (int i = 0; i < TILES; i++) {
        float w_scales[2];
        UNROLL for (int row = 0; row < 2; row++) w_scales[row] =
            W_GROUP_SCALES ? float_scale(stored[i][row]) : 1.0f;
        UNROLL for (int j = 0; j < TOKENS / 2; j++) {
            float2 x = X_GROUP_SCALES ? x_scales[j / 4 * 4] : make_float2(1.0f, 1.0f);
            float scale = w_scales[j / 2 % 2] * (j % 2 ? x.y : x.x);
            totals[i][j] = fmaf(sums[i][j], scale, totals[i][j]);
        }
    }
}

// The first wgmma ignores them. But unset, every height's would be held in registers at once.
template <int TOKENS> DEVICE void define_sums(wgmma_sum (&sums)[TILES][SUMS]) {
    UNROLL for (int i = 0; HEIGHTS > 1 && i < TILES * TOKENS / 2; i++) {
        sums[i % TILES][i / TILES] = 0;
        pin(sums[i % TILES][i / TILES]);
    }
}
