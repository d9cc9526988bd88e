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

#include "sm90/wgmma_operands.cuh"

constexpr int BATCH_STEPS = TILES == 1 && SLABS % 2 == 0 && STEP_K == 16 ? 4 : 2;
constexpr int BATCH_K = BATCH_STEPS * STEP_K;

// Rounds of 512 would be too long: sums of one sign and varied sizes then come out 0.55% low.
constexpr int ROUND_K = PROMOTES && !W_GROUP_SCALES ? 256 : BLOCK_K;
static_assert(ROUND_K / BATCH_K % 2 == 0 && !X_GROUP_SCALES, "round shape");

// What a warp has ready. Below, a `column` is a batch's first, counted from the start of a round.
struct operands {
    u32 a[2][TILES][BATCH_STEPS][4];
    lane_weights packed[TILES];
};

DEVICE void load_batch(operands &next, const weight_reader &reader, int column) {
    if (column % BLOCK_K == 0)
        wait_for_stage(reader);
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
    u32 tokens = tokens_of(stage);
    wgmma_begin();
    UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
        int offset = offset_of(column % BLOCK_K / STEP_K + s);
        UNROLL for (int i = 0; i < TILES; i++) {
            wgmma<TOKENS>(sums[i], ready.a[column / BATCH_K % 2][i][s], tokens + offset,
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
        u32 w_scales[TILES][2];
        keep_scales(w_scales, next.packed);
        multiply_round<TOKENS>(sums, args, reader, next, columns, false, held);
        wait_for_sums<TOKENS>(sums);
        release_stage(reader, held);
        promote<TOKENS>(totals, sums, w_scales, held, lane);
    }
#endif
    advance(reader.cursor, args.stages);
}
