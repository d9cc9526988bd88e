// Row layouts and the order of tiles. Beside the macros of packing.cuh, every main loop is given:
//
//   BLOCK_M, BLOCK_N   a tile's tokens and channels     BLOCK_K       the columns of a stage
//   OPERAND            OPERAND_* that it multiplies     OUT_TYPE      FORMAT_* of Y
//   ACTIVATION         the row of ACTIVATIONS           RESIDUAL      a run may add one
//   GROUPED            its tiles come from the table that the routing kernel wrote
//   X_GROUP            columns to a token's scale where the tensor cores apply it, and else 0
//   LATE_SCALES        the weights' group scales multiply sums, and not 16-bit operands
//   THREADS            of a block                       CTAS_PER_SM   that registers must allow
//   HEADER_BYTES       of shared memory before the ring STAGE_BYTES   of each stage, with padding
//   STAGES             of the ring; or MAX_STAGES, where their number is a run-time value
#pragma once

#include "common/packing.cuh"

constexpr int WEIGHT_TILES = BLOCK_N / 16;

struct tile {
    int expert, first, count; // as in row_tile
    int channel;              // the first packed row
};

DEVICE int divide_up(int a, int b) { return ((u32)a + b - 1) / b; }

// Under programmatic dependent launch, a kernel starts once the one before has let it, and sees
// that one's writes only after wait_for_previous_kernel. A kernel that waits before it lets the
// next start so promises the next that everything before itself is complete:
//
//     routing    | writes the tiles |
//     gate_up        | set-up, waits | lets start | multiplies |
//     down                                        | reads its tiles, loads weights, waits |
//
// Tiles that are `old_tiles` come from before the previous kernel, and need no wait of their own.
DEVICE void wait_for_tiles(const gemm_args &args) {
    if (GROUPED && !args.old_tiles)
        wait_for_previous_kernel();
    let_next_kernel_start();
}

DEVICE int row_tile_count(const gemm_args &args) {
    return GROUPED ? *args.tile_count : divide_up(args.m, BLOCK_M);
}

DEVICE tile tile_at(const gemm_args &args, int row_index, int column_index) {
    if (GROUPED) {
        row_tile rows = args.tiles[row_index];
        return {rows.expert, rows.first, rows.count, column_index * BLOCK_N};
    }
    int first = row_index * BLOCK_M;
    return {0, first, min(BLOCK_M, args.m - first), column_index * BLOCK_N};
}

// Tiles that run together cover a band of rows and neighbouring weights, so both stay in L2.
// A division would hold up each tile by some 100 ns, so the usual cases have none.
DEVICE int2 banded_position(const gemm_args &args, u32 index, u32 row_tiles) {
    constexpr u32 BAND = BLOCK_M > 128 && !W_CORE_MATRICES ? 4 : 8;
    u32 first = __umul64hi(index / BAND * 2ull, args.column_inverse) * BAND;
    u32 height = min(BAND, row_tiles - first);
    index -= first * args.column_tiles;
    u32 column = index >> __popc(height - 1);
    if (height & (height - 1)) {
        asm volatile(""); // keeps the branch
        column = index / height;
    }
    return make_int2(first + index - column * height, column);
}

DEVICE int y_row_of(const gemm_args &args, int position) {
    return GROUPED && args.y_order ? args.y_order[position] : position;
}

DEVICE int x_row_of(const gemm_args &args, int position) {
    return GROUPED && args.order ? args.order[position] / args.top_k : position;
}

DEVICE const u8 *slice_of(const gemm_args &args, const tile &at) {
    return args.weights + at.expert * args.slice_bytes;
}

// The chunks of the tile's `index`th group of 16 rows.
DEVICE const u8 *chunks_of(const gemm_args &args, const tile &at, int index) {
    return slice_of(args, at) + (i64)(at.channel / 16 + index) * args.chunks * CHUNK_BYTES;
}

DEVICE int live_weight_tiles(const gemm_args &args, const tile &at) {
    return min(WEIGHT_TILES, divide_up(args.n - at.channel, 16));
}
