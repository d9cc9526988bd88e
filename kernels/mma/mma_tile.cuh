// Multiplies one shared-memory stage of 16-bit or INT8 operands with mma.sync, a unit at a time.
#pragma once

#include "mma/instruction.cuh"
#include "mma/warp_tile.cuh"

// A batch is the two steps whose tokens one ldmatrix loads: 64 bytes of each.
constexpr int BATCH_K = 2 * STEP_K, UNIT_BATCHES = 64 / BATCH_K;

// Where a lane finds its warp's first unit of a stage.
struct stage_reader {
    const u8 *stages;
    lane_offsets weights;
    u32 tokens; // a shared address, in stage 0
    int column;
};

DEVICE stage_reader reader_of(const u8 *stages, u32 warp, u32 lane, int = BLOCK_M) {
    u32 unit = warp / WARPS_N % WARPS_K;
    u32 tokens = X_OFFSET + lane % 8 * X_ROW_BYTES + lane / 8 * 16 + unit * UNIT_BATCHES * 64;
    return {stages, stage_offsets(unit, warp, lane), kept(shared_address(stages) + tokens),
            64 * (int)unit};
}

DEVICE void add_scaled(warp_sums &totals, const warp_sums &sums, const lane_weights *w) {
    UNROLL for (int i = 0; i < WARP_TILES * TOKEN_GROUPS; i++) {
        int tile = i / TOKEN_GROUPS, group = i % TOKEN_GROUPS;
        float even = group_scale(w[tile], 0, 0), odd = group_scale(w[tile], 0, 1);
        float4 &total = totals.of[tile][group], sum = sums.of[tile][group];
        total = make_float4(fmaf(sum.x, even, total.x), fmaf(sum.y, even, total.y),
                            fmaf(sum.z, odd, total.z), fmaf(sum.w, odd, total.w));
    }
}

// `columns` is a multiple of 32, and at least BLOCK_K if WHOLE. Rows past the tile's edges may hold
// any bytes: they reach only sums that are never stored.
template <bool WHOLE>
DEVICE void multiply_units(warp_sums &totals, const stage_reader &reader, int stage, int columns) {
    const u8 *weights = reader.stages + stage * STAGE_BYTES;
    u32 tokens = reader.tokens + stage * STAGE_BYTES;
    columns -= reader.column;
    UNROLL for (int unit = 0; unit < BLOCK_K / 64; unit += WARPS_K) {
        if (!WHOLE && 64 * unit >= columns)
            return;
        lane_weights w[WARP_TILES];
        UNROLL for (int i = 0; i < WARP_TILES; i++) {
            w[i] = load_weights(weights + i * TILE_BYTES, unit, reader.weights);
        }
        warp_sums unscaled = {}, &sums = LATE_SCALES ? unscaled : totals;
        UNROLL for (int batch = 0; batch < UNIT_BATCHES; batch++) {
            int left = columns - 64 * unit - BATCH_K * batch;
            if (!WHOLE && left <= 0)
                break;
            u32 a[WARP_TILES][2][4];
            UNROLL for (int i = 0; i < 2 * WARP_TILES; i++)
                decode_step(w[i / 2], 2 * batch + i % 2, a[i / 2][i % 2]);
            if (BLOCK_M >= 64 && unit + batch > 0)
                __syncwarp(); // or ptxas would load every batch's tokens at once, and spill
            UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
                u32 b[4];
                load_matrices(b, tokens + group * 8 * X_ROW_BYTES +
                                     (unit * UNIT_BATCHES + batch) * 64);
                UNROLL for (int step = 0; step < 2; step++) {
                    if (!WHOLE && STEP_K == 32 && step * STEP_K >= left)
                        break;
                    UNROLL for (int i = 0; i < WARP_TILES; i++)
                        mma(sums.of[i][group], a[i][step], b + 2 * step);
                }
            }
        }
        if constexpr (LATE_SCALES)
            add_scaled(totals, sums, w);
    }
}
