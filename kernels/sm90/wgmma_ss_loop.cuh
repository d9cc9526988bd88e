// A warpgroup's way through one tile, with both operands in shared memory and tokens on the M side.
//
// Of a piece, lane 4g + t of warp w holds tokens
// 16w + g and 16w + g + 8. The even and the odd rows of a weight tile are separate core matrices,
// so of each 16 channels it holds 4t to 4t + 3:
//
//     sums[8 * tile + ...]   0    1      2    3      4      5      6      7
//     token                  g    g      g+8  g+8    g      g      g+8    g+8
//     channel                4t   4t+2   4t   4t+2   4t+1   4t+3   4t+1   4t+3
//
// The 8-bit tensor cores keep few bits, so each stage's sums are added into FP32 totals, times the
// stage's group scales. A lane has only two tokens and two weight scales for that, which is why
// this loop is faster than wgmma.cu's. One warpgroup adds while another multiplies.
#pragma once

#include "sm90/wgmma_ss_scales.cuh"

constexpr int SUMS = PIECE_N / 2;
static_assert(BLOCK_K == 128 && OPERAND == OPERAND_E4M3, "a stage is one scale group of FP8");
static_assert(LOADED_BYTES <= STAGE_BYTES && STAGE_BYTES % 1024 == 0, "stage size");

// A stage is [token][128 swizzled bytes], and then [64 columns][weight tile][row parity][16
// columns] of core matrices.
struct operand_reader : ring_reader {
    u32 full, tokens, weights; // shared addresses in stage 0; the first piece's operands, over 16
    scale_reader scales;
};

DEVICE operand_reader start_reading_operands(const gemm_args &args, u32 warp, u32 lane) {
    u32 stage = shared_address(stage_at(0)) & 0x3FFFF;
    return {start_reading(args, lane), uniform(shared_address(header().ring.full)),
            uniform((stage + piece_token(warp, 0) * 128) / 16),
            uniform((stage + WEIGHTS_OFFSET + piece_channel(warp, 0) * 64) / 16),
            start_reading_scales(warp, lane)};
}

DEVICE void wait_for_stage(const operand_reader &reader) {
    barrier_wait_at(reader.full + 8 * reader.cursor.stage, reader.cursor.parity);
}

DEVICE void start_piece(float (&sums)[SUMS], const operand_reader &reader, int i) {
    u32 stage = reader.cursor.stage * (STAGE_BYTES / 16);
    u32 tokens = reader.tokens + stage + piece_token(0, i) * 128 / 16;
    u32 weights = reader.weights + stage + piece_channel(0, i) * 64 / 16;
    wgmma_begin();
    UNROLL for (int step = 0; step < 4; step++) {
        u32 offset = step / 2 * BLOCK_N * 64 + step % 2 * 256;
        wgmma_ss<PIECE_N>(sums, swizzled_rows(tokens + 2 * step),
                          core_matrices(weights + offset / 16), step > 0);
    }
    wgmma_commit();
}

DEVICE void promote(float (&totals)[SUMS], float (&sums)[SUMS], const piece_scales &s) {
    UNROLL for (int j = 0; j < SUMS; j++) pin(sums[j]);
    UNROLL for (int j = 0; j < SUMS; j++) {
        totals[j] = fmaf(sums[j], scale_of(s, j / 2 % 2, j / 4 % 2), totals[j]);
        pin(totals[j]);
    }
}

// A narrow piece is over too soon for the other warpgroup to cover its additions. It leaves
// registers for a second set of sums, so each stage's are added while the next stage runs. Another
// must follow.
DEVICE void multiply_four_stages(float (&totals)[SUMS], const gemm_args &args,
                                 operand_reader &reader, piece_scales &next) {
    float sums[2][SUMS];
    start_piece(sums[0], reader, 0);
    UNROLL for (int step = 0; step < 4; step++) {
        int stage = reader.cursor.stage;
        piece_scales now = next;
        if (step == 3) {
            release_scales(reader.scales);
            wait_for_scales(reader.scales);
        }
        next = read_scales(reader.scales, (step + 1) % 4, 0);
        advance(reader.cursor, args.stages);
        wait_for_stage(reader);
        if (step < 3) {
            start_piece(sums[(step + 1) % 2], reader, 0);
            wgmma_wait<1>();
        } else {
            wgmma_wait<0>();
        }
        release_stage(reader, stage);
        promote(totals, sums[step % 2], now);
    }
}

// Only the first LIVE pieces have any tokens. The other warpgroup covers only so long a gap between
// two pieces. So the wait for the next stage comes while a piece runs, and scales are read a piece
// ahead: a load from shared memory queues behind the tensor cores' own.
template <int LIVE>
DEVICE void multiply_tile(float (&totals)[PIECES][SUMS], const gemm_args &args,
                          operand_reader &reader, int steps) {
    // Or ptxas would clear the other pieces' totals after every stage.
    UNROLL for (int j = LIVE * SUMS; LIVE && j < PIECES * SUMS; j++)
        pin(totals[j / SUMS][j % SUMS]);
    wait_for_scales(reader.scales);
    piece_scales next = read_scales(reader.scales, 0, 0);
    wait_for_stage(reader);
    if constexpr (LIVE == 1 && PIECES == 1 && PIECE_N <= 64) {
        NO_UNROLL for (; steps > 4; steps -= 4) multiply_four_stages(totals[0], args, reader, next);
    }
    NO_UNROLL for (;; steps -= 4) {
        UNROLL for (int step = 0; step < 4; step++) {
            int stage = reader.cursor.stage;
            bool last = step + 1 == steps;
            UNROLL for (int i = 0; i < (LIVE ? LIVE : 1); i++) {
                bool ends_stage = i + 1 >= LIVE;
                float sums[SUMS];
                piece_scales now = next;
                if (LIVE)
                    start_piece(sums, reader, i);
                if (ends_stage) {
                    advance(reader.cursor, args.stages);
                    if (step == 3 || last)
                        release_scales(reader.scales);
                    if (!last) {
                        if (step == 3)
                            wait_for_scales(reader.scales);
                        next = read_scales(reader.scales, (step + 1) % 4, 0);
                        wait_for_stage(reader);
                    }
                } else {
                    next = read_scales(reader.scales, step, i + 1);
                }
                wgmma_wait<0>();
                if (ends_stage)
                    release_stage(reader, stage);
                if (LIVE)
                    promote(totals[i], sums, now);
            }
            if (last)
                return;
        }
    }
}
