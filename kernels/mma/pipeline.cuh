// One tile, over a pipeline of STAGES stages that every thread helps to fill. The file that
// includes this defines stage_reader, reader_of and multiply_units for its operands.
#pragma once

#include "common/copies.cuh"

struct pipeline_header {
    epilogue_table table;
    int x_row[BLOCK_M];
};
static_assert(sizeof(pipeline_header) <= HEADER_BYTES, "the planner's header is too small");
static_assert(THREADS == 32 * MMA_WARPS, "every warp multiplies");

template <typename Int> DEVICE Int bytes_of(Int columns) {
    return OPERAND == OPERAND_FP4 ? columns / 2 : OPERAND_BYTES(OPERAND) * columns;
}

// Commits even past the end of K, so that the number of groups in flight never changes.
DEVICE void load_stage(u8 *stage, const gemm_args &args, const tile &at, const int *x_row,
                       int index) {
    constexpr u32 PIECE_K = 128 / OPERAND_BITS(OPERAND);
    constexpr u32 TILE_PIECES = TILE_BYTES / 16, ROW_PIECES = BLOCK_K / PIECE_K;
    i64 first_column = (i64)index * BLOCK_K;
    if (first_column < args.x_cols) {
        int columns = min((i64)BLOCK_K, args.x_cols - first_column);
        u32 pieces = divide_up(columns, CHUNK_K) * (CHUNK_BYTES / 16);
        const u8 *weights = chunks_of(args, at, 0) + (i64)index * TILE_BYTES;
        i64 tile_stride = (i64)args.chunks * CHUNK_BYTES;
        u32 end = live_weight_tiles(args, at) * TILE_PIECES;
        _Pragma("unroll 2") for (u32 i = threadIdx.x; i < end; i += THREADS) {
            if (i % TILE_PIECES < pieces)
                copy_16_bytes(stage + 16 * i,
                              weights + i / TILE_PIECES * tile_stride + i % TILE_PIECES * 16);
        }
        _Pragma("unroll 2") for (u32 i = threadIdx.x; i < at.count * ROW_PIECES; i += THREADS) {
            u32 token = i / ROW_PIECES, column = i % ROW_PIECES * PIECE_K;
            u8 *to = stage + X_OFFSET + token * X_ROW_BYTES + bytes_of(column);
            if (column < columns)
                copy_16_bytes(to, args.x + x_row[token] * args.x_stride +
                                      bytes_of(first_column + column));
            else if (OPERAND == OPERAND_FP4) // K may end inside an instruction
                *(uint4 *)to = {};
        }
#if OPERAND_IS_SCALED(OPERAND)
        load_token_scales(stage + SCALES_IN_STAGE, args, x_row, at.count, index);
#endif
    }
    commit_copies();
}

DEVICE void main_loop(const gemm_args &args) {
    extern __shared__ __align__(128) u8 shared[];
    pipeline_header &header = *(pipeline_header *)shared;
    u8 *stages = shared + HEADER_BYTES;
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

    wait_for_tiles(args);
    wait_for_previous_kernel();
    int row_tiles = row_tile_count(args);
    if (blockIdx.x >= row_tiles * args.column_tiles)
        return;
    int2 position = banded_position(args, blockIdx.x, row_tiles);
    tile at = tile_at(args, position.x, position.y);
    for (int token = threadIdx.x; token < at.count; token += THREADS)
        header.x_row[token] = x_row_of(args, at.first + token);
    __syncthreads();

    NO_UNROLL for (int index = 0; index < STAGES - 1; index++)
        load_stage(stages + index * STAGE_BYTES, args, at, header.x_row, index);
    fill_epilogue_table<THREADS>(header.table, args, at, true, DECODE_SHIFT, threadIdx.x);

    warp_sums sums = {};
    stage_reader reader = reader_of(stages, warp, lane);
    u32 index = 0;
    NO_UNROLL for (; index < (u32)args.x_cols / BLOCK_K; index++) {
        // After the barrier this stage is whole, and the one before it is free to refill.
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        u32 ahead = index + STAGES - 1;
        load_stage(stages + ahead % STAGES * STAGE_BYTES, args, at, header.x_row, ahead);
        multiply_units<true>(sums, reader, index % STAGES, BLOCK_K);
    }
    if (int columns = (u32)args.x_cols % BLOCK_K) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        multiply_units<false>(sums, reader, index % STAGES, columns);
    }

    if constexpr (WARPS_K == 1) {
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
            if (8 * group >= at.count)
                break;
            UNROLL for (int i = 0; i < WARP_TILES; i++) {
                store_fragment(args, header.table,
                               channels_of(header.table, at, warp * WARP_TILES + i, lane), group,
                               lane, sums.of[i][group]);
            }
        }
    } else {
        __syncthreads();
        write_partials((float4 *)stages, sums, warp, lane);
        __syncthreads();
        store_partials(args, header.table, at, (float4 *)stages, warp, lane);
    }
}
