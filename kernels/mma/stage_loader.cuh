// Fills stages with copies of 16 bytes, by the threads that also multiply. Every instruction here
// is taken from the tensor cores, so a thread works out one address for its weights and one for its
// tokens, once. Each of its copies then lies at a fixed distance from those.
//
//     weights   TILE_THREADS threads to each weight tile, which take its pieces in turn
//     tokens    ROW_THREADS threads to each of ROWS_AT_ONCE rows, likewise
#pragma once

#include "common/copies.cuh"

constexpr u32 TILE_PIECES = TILE_BYTES / 16, TILE_THREADS = THREADS / WEIGHT_TILES;
constexpr u32 PIECE_K = 128 / OPERAND_BITS(OPERAND), ROW_PIECES = BLOCK_K / PIECE_K;
constexpr u32 ROW_THREADS = ROW_PIECES < 32 ? ROW_PIECES : 32, ROWS_AT_ONCE = THREADS / ROW_THREADS;

struct stage_loader {
    const u8 *weights, *tokens; // this thread's first pieces of the next stage
    u32 weights_to, tokens_to;  // their places in a stage
    u32 piece;                  // in its weight tile, or past the end if it has no tile
    int column;                 // of its tokens, in a stage
    int rows;                   // of the tile, from its first one on
};

DEVICE u32 first_row() { return threadIdx.x / ROW_THREADS; }
DEVICE int first_column() { return threadIdx.x % ROW_THREADS * PIECE_K; }

// `first` is the block's first column. A grouped tile's rows may lie anywhere, so they are looked
// up.
DEVICE stage_loader loader_of(const gemm_args &args, const tile &at, u32 first) {
    u32 weight_tile = threadIdx.x / TILE_THREADS, piece = threadIdx.x % TILE_THREADS;
    const u8 *row = args.x + (GROUPED ? 0 : (at.first + first_row()) * args.x_stride);
    return {chunks_of(args, at, weight_tile) + (u64)(first / CHUNK_K) * CHUNK_BYTES + 16 * piece,
            row + (u64)((first + first_column()) / PIECE_K) * 16,
            kept(weight_tile * TILE_BYTES + 16 * piece),
            kept(X_OFFSET + first_row() * X_ROW_BYTES + first_column() / PIECE_K * 16),
            kept((int)weight_tile < live_weight_tiles(args, at) ? piece : TILE_PIECES),
            (int)kept(first_column()),
            (int)kept(at.count - first_row())};
}

// In both, `columns` are those that are left of the block's part of K. If there are none, no copy
// is made, with no branch that would keep ptxas from spreading them among the products.
DEVICE void load_stage_weights(u8 *stage, stage_loader &from, int columns) {
    u32 pieces = divide_up(min(max(columns, 0), BLOCK_K), CHUNK_K) * (CHUNK_BYTES / 16);
    UNROLL for (u32 i = 0; i < TILE_PIECES; i += TILE_THREADS) {
        if (from.piece + i < pieces)
            copy_16_bytes(stage + from.weights_to + 16 * i, from.weights + 16 * i);
    }
    from.weights += TILE_BYTES;
}

DEVICE void load_stage_tokens(u8 *stage, stage_loader &from, const gemm_args &args,
                              const int *x_row, int columns) {
    const u8 *tokens = from.tokens;
    UNROLL for (int i = 0; i < BLOCK_M; i += ROWS_AT_ONCE) {
        if (GROUPED && i < from.rows)
            tokens = from.tokens + x_row[first_row() + i] * args.x_stride;
        UNROLL for (int j = 0; j < ROW_PIECES; j += ROW_THREADS) {
            u8 *to = stage + from.tokens_to + i * X_ROW_BYTES + 16 * j;
            bool inside = from.column + j * (int)PIECE_K < columns;
            if (i < from.rows && inside)
                copy_16_bytes(to, tokens + 16 * j);
            else if (i < from.rows && OPERAND == OPERAND_FP4) // K may end inside an instruction
                *(uint4 *)to = {};
        }
        tokens += GROUPED ? 0 : ROWS_AT_ONCE * args.x_stride;
    }
    from.tokens += 16 * ROW_PIECES;
}
