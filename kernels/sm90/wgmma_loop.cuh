// A warpgroup's way through one tile: from the ring, through its registers, to FP32 totals.
//
// On the FP8 route a warp's own instructions take as long as two warps' wgmmas, and a load from
// shared memory takes 100 cycles. So while one batch of wgmmas runs, the next is decoded into a
// second set of registers, from words that were loaded before the batch began:
//
//     tensor cores             | batch 0           | batch 1           | batch 2
//     the warp     decode 0, load 1, start 0, decode 1, load 2, start 1, wait for 0, decode 2, ...
//
// A batch is the wgmmas of one commit group. A round is the batches between two additions into
// FP32.
#pragma once

#include "sm90/wgmma_output.cuh"

constexpr int BATCH_STEPS = TILES == 1 && SLABS % 2 == 0 && STEP_K == 16 ? 4 : 2;
constexpr int BATCH_K = BATCH_STEPS * STEP_K;

// Weights that need no decoding are operands as soon as they load, so they cannot load early.
constexpr bool LOADS_EARLY = W_BITS < OPERAND_BITS(OPERAND);

constexpr bool LANE_BLOCKS = W_LANE_BLOCKS && OPERAND_BYTES(OPERAND) == 1;

// The 8-bit tensor cores keep few bits, so their sums are added into FP32 after each round, which
// is also where scales of 128 columns apply. Every 512 columns is too seldom: sums of one sign and
// varied sizes then come out 0.55% low.
#define PROMOTES (OPERAND_BYTES(OPERAND) == 1 || LATE_SCALES)
constexpr bool W_GROUP_SCALES = PROMOTES && W_FLOAT_SCALES;
constexpr bool GROUP_SCALES = W_GROUP_SCALES || X_GROUP_SCALES;
constexpr int ROUND_K = PROMOTES && !GROUP_SCALES ? 256 : BLOCK_K;

static_assert(LOADED_BYTES + X_GROUP_SCALES * 4 * BLOCK_M <= STAGE_BYTES, "stage size");
static_assert(STAGE_BYTES % 1024 == 0 && ROUND_K / BATCH_K % 2 == 0, "stage shape");
static_assert(!GROUP_SCALES || BLOCK_K == 128, "a stage is one scale group");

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

// What a warp has ready. Below, a `column` is a batch's first, counted from the start of a round.
struct operands {
    u32 a[2][TILES][BATCH_STEPS][4];
    lane_weights packed[TILES];
};

DEVICE void load_batch(operands &next, const weight_reader &reader, int column) {
    if (column % BLOCK_K == 0)
        barrier_wait(&header().ring.full[reader.cursor.stage], reader.cursor.parity);
    UNROLL for (int i = 0; i < TILES && (column % 64 == 0 || !LOADS_EARLY); i++) {
        next.packed[i] = weights_in(reader, reader.cursor.stage, i, column % BLOCK_K / 64);
    }
}

// Only once the batch before the last is done, since that reads the same registers.
DEVICE void decode_batch(operands &next, const weight_reader &reader, int column) {
    if (!LOADS_EARLY)
        load_batch(next, reader, column);
    UNROLL for (int i = 0; i < TILES; i++) {
        UNROLL for (int word = 0; LOADS_EARLY && word < W_WORDS; word++) {
            pin(next.packed[i].words[word]);
        }
        UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
            u32 *a = next.a[column / BATCH_K % 2][i][s];
            decode_step(next.packed[i], column % 64 / STEP_K + s, a);
            UNROLL for (int j = 0; j < 4; j++) pin(a[j]);
        }
    }
}

template <int TOKENS>
DEVICE void start_batch(wgmma_sum (&sums)[TILES][SUMS], const operands &ready, int stage,
                        int column, bool accumulate) {
    u32 tokens = (shared_address(stage_at(stage)) & 0x3FFFF) / 16;
    wgmma_begin();
    UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
        int step = column % BLOCK_K / STEP_K + s, offset = step / 4 * SLAB_BYTES + step % 4 * 32;
        UNROLL for (int i = 0; i < TILES; i++) {
            wgmma<TOKENS>(sums[i], ready.a[column / BATCH_K % 2][i][s], tokens + offset / 16,
                          accumulate || s > 0);
        }
    }
    wgmma_commit();
}

// Multiplies up to ROUND_K of the `columns` that are left, and returns whether there are more. The
// last batch is left running, and its stage `held`. The cursor stops at the tile's last stage.
template <int TOKENS>
DEVICE bool multiply_round(wgmma_sum (&sums)[TILES][SUMS], const gemm_args &args,
                           weight_reader &reader, operands &next, int columns, bool accumulate,
                           int &held) {
    ring_cursor &cursor = reader.cursor;
    UNROLL for (int column = 0; column < ROUND_K; column += BATCH_K) {
        int following = column + BATCH_K, stage = cursor.stage;
        bool more = following % 64 || following < columns, started = accumulate || column > 0;
        if (following % BLOCK_K == 0) {
            ring_cursor ahead = cursor;
            advance(ahead, args.stages);
            cursor = {more ? ahead.stage : stage, more ? ahead.parity : cursor.parity};
        }
        if (LOADS_EARLY)
            load_batch(next, reader, following);
        start_batch<TOKENS>(sums, next, stage, column, started);
        wgmma_wait<1>();
        if (column % BLOCK_K == 0)
            release_stage(reader, held, started);
        held = stage;
        if (!more) // this branch also keeps ptxas from using the loads at once
            return false;
        decode_batch(next, reader, following);
    }
    return true;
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

template <int TOKENS>
DEVICE void multiply_tile(float (&totals)[TILES][SUMS], const gemm_args &args,
                          weight_reader &reader, int columns, int lane) {
    operands next;
    int held = 0;
    if (LOADS_EARLY)
        load_batch(next, reader, 0);
    decode_batch(next, reader, 0);
#if !PROMOTES
    define_sums<TOKENS>(totals);
    NO_UNROLL for (bool started = false;
                   multiply_round<TOKENS>(totals, args, reader, next, columns, started, held);
                   started = true) {
        columns -= ROUND_K;
    }
    wait_for_sums<TOKENS>(totals);
    release_stage(reader, held);
#else
    wgmma_sum sums[TILES][SUMS];
    define_sums<TOKENS>(sums);
    UNROLL for (int i = 0; i < TILES * SUMS; i++) totals[i / SUMS][i % SUMS] = 0.0f;
    __builtin_assume(columns > 0);
    NO_UNROLL for (; columns > 0; columns -= ROUND_K) {
        u32 w_scales[TILES][2]; // they came with the round's first words
        UNROLL for (int i = 0; W_GROUP_SCALES && i < 2 * TILES; i++) w_scales[i / 2][i % 2] =
            stored_scale(next.packed[i / 2], 0, i % 2);
        multiply_round<TOKENS>(sums, args, reader, next, columns, false, held);
        wait_for_sums<TOKENS>(sums);
        release_stage(reader, held);
        promote<TOKENS>(totals, sums, w_scales, held, lane);
        if (X_GROUP_SCALES)
            barrier_arrive(&header().scales_empty[held]);
    }
#endif
    advance(reader.cursor, args.stages);
}
