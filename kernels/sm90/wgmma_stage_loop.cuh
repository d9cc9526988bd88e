// A warpgroup's way through one tile, with 8-bit operands and scales for each stage.
//
// A stage is only four wgmmas, whose sums must be complete before they are scaled. That is too few
// to decode under, so they start together, and the other warpgroup multiplies in the gaps:
//
//     tensor cores           | first's 0       | second's 0      | first's 1       | second's 1
//     the first     decode 0 | load 1, wait    | scale, decode 1 | load 2, wait    | scale, ...
//     the second             | decode 0        | load 1, wait    | scale, decode 1 | load 2, wait
//
// The last stage may reach past K. Its tokens are zeros there, and its weights are finite.
#pragma once

#include "sm90/wgmma_operands.cuh"

constexpr int STAGE_UNITS = BLOCK_K / 64, UNIT_STEPS = 64 / STEP_K;
constexpr int STAGE_STEPS = STAGE_UNITS * UNIT_STEPS;

using stage_words = lane_weights[STAGE_UNITS][TILES];

DEVICE void load_stage(stage_words &packed, const weight_reader &reader) {
    wait_for_stage(reader);
    UNROLL for (int i = 0; i < STAGE_UNITS * TILES; i++) {
        packed[i / TILES][i % TILES] =
            weights_in(reader, reader.cursor.stage, i % TILES, i / TILES);
    }
}

template <int TOKENS>
DEVICE void start_stage(wgmma_sum (&sums)[TILES][SUMS], const stage_words &packed, int stage) {
    u32 a[STAGE_STEPS][TILES][4], tokens = tokens_of(stage);
    UNROLL for (int step = 0; step < STAGE_STEPS; step++) {
        UNROLL for (int i = 0; i < TILES; i++) {
            decode_step(packed[step / UNIT_STEPS][i], step % UNIT_STEPS, a[step][i]);
            UNROLL for (int j = 0; j < 4; j++) pin(a[step][i][j]);
        }
    }
    wgmma_begin();
    UNROLL for (int step = 0; step < STAGE_STEPS; step++) {
        UNROLL for (int i = 0; i < TILES; i++) {
            wgmma<TOKENS>(sums[i], a[step][i], tokens + offset_of(step), step > 0);
        }
    }
    wgmma_commit();
}

template <int TOKENS>
DEVICE void multiply_tile(float (&totals)[TILES][SUMS], const gemm_args &args,
                          weight_reader &reader, int columns, int lane) {
    stage_words packed;
    if (LOADS_EARLY)
        load_stage(packed, reader);
    wgmma_sum sums[TILES][SUMS];
    define_sums<TOKENS>(sums);
    UNROLL for (int i = 0; i < TILES * SUMS; i++) totals[i / SUMS][i % SUMS] = 0.0f;
    __builtin_assume(columns > 0);
    NO_UNROLL for (; columns > 0; columns -= BLOCK_K) {
        int stage = reader.cursor.stage;
        if (!LOADS_EARLY)
            load_stage(packed, reader);
        u32 w_scales[TILES][2];
        keep_scales(w_scales, packed[0]);
        start_stage<TOKENS>(sums, packed, stage);
        advance(reader.cursor, args.stages);
        if (LOADS_EARLY && columns > BLOCK_K)
            load_stage(packed, reader);
        wait_for_sums<TOKENS>(sums);
        release_stage(reader, stage);
        promote<TOKENS>(totals, sums, w_scales, stage, lane);
        if (X_GROUP_SCALES)
            barrier_arrive(&header().scales_empty[stage]);
    }
}
