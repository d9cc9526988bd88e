// Writes the table of row tiles. Thread e of one block looks after expert e.
#pragma once

#include "common/base.cuh"
#include "routing/args.h"

DEVICE u64 warp_prefix(u64 value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        u64 before = __shfl_up_sync(~0u, value, distance);
        value += threadIdx.x % 32 >= distance ? before : 0;
    }
    return value;
}

// The sum of `value` over the threads before this one.
DEVICE u64 block_prefix(u64 value) {
    __shared__ u64 warp_totals[32];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u64 within = warp_prefix(value);
    if (lane == 31)
        warp_totals[warp] = within;
    __syncthreads();
    return within - value + __shfl_sync(~0u, warp_prefix(lane < warp ? warp_totals[lane] : 0), 31);
}

DEVICE u32 tiles_for(const tile_table &table, u32 rows) {
    return (rows + table.block_m - 1) / table.block_m;
}

DEVICE void write_tiles(const tile_table &table, i64 first_tile, row_tile rows, int experts) {
    u32 tiles = tiles_for(table, rows.count);
    // Offsets that overlap could ask for more tiles than there is room for.
    for (int i = 0; i < tiles && first_tile + i < table.capacity; i++)
        table.tiles[first_tile + i] = {rows.expert, rows.first + i * table.block_m,
                                       min(table.block_m, rows.count - i * table.block_m)};
    if (rows.expert == experts - 1) {
        table.count[0] = min(first_tile + tiles, (i64)table.capacity);
        table.count[1] = rows.first + rows.count;
    }
}
