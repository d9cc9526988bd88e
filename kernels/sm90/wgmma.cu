// Hopper, many rows: TMA fills a ring, and warpgroups decode weights into wgmma's register operand.
//
// Blocks are persistent. A cluster either shares each load of activations between neighbouring
// column tiles (cluster_n), or splits the K of a single tile (split_k).
//
// Shared memory is [header][ring][output staging or inbox]. A stage ends with any group scales, one
// for each token.
#include "sm90/heights.h"
#include "sm90/wgmma_loop.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;

DEVICE void load_group_scales(const gemm_args &args, int lane) {
    ring_cursor cursor = {0, 1};
    for_each_tile(args, [&](const tile &at, int first, int columns) {
        NO_UNROLL for (int index = first; index < first + divide_up(columns, BLOCK_K);
                       index++, advance(cursor, args.stages)) {
            u32 to = shared_address(stage_at(cursor.stage) + LOADED_BYTES);
            barrier_wait(&header().scales_empty[cursor.stage], cursor.parity);
            NO_UNROLL for (int token = lane; token < at.count; token += 32) {
                const float *row =
                    args.x_group_scales + x_row_of(args, at.first + token) * args.x_group_stride;
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + 4 * token),
                             "l"(row + index)
                             : "memory");
            }
            barrier_arrive_after_copies(&header().ring.full[cursor.stage]);
        }
    });
    wait_for_own_copies();
}

constexpr int TABLE_THREADS = X_GROUP_SCALES ? 32 : 64;

DEVICE void load_tables(const gemm_args &args, int thread) {
    int parity = 1;
    for_each_tile(args, [&](const tile &at, int, int) {
        barrier_wait(&header().table_empty, parity);
        fill_epilogue_table<TABLE_THREADS>(header().table, args, at, true, DECODE_SHIFT, thread);
        barrier_arrive(&header().table_full);
        parity ^= 1;
    });
}

// Each height has its own stores: were the sums to meet, the assembler would run out of registers.
template <int HEIGHT>
DEVICE void take_tile(const tma_args &all, const tile &at, int columns, ring_reader &reader,
                      int parity, int lane) {
    constexpr int TOKENS = LOOP_HEIGHT(BLOCK_M, HEIGHT < HEIGHTS ? HEIGHT : 0);
    float totals[TILES][SUMS];
    multiply_tile<TOKENS>(totals, all.gemm, reader, columns, lane);
    barrier_wait(&header().table_full, parity);
    store_tile<TOKENS>(all, header().table, &header().inbox_full, at, totals);
}

DEVICE void consume(const tma_args &all, int warp, int lane) {
    const gemm_args &args = all.gemm;
    ring_reader reader = start_reading(args, warp, lane);
    int parity = 0;
    for_each_tile(args, [&](const tile &at, int, int columns) {
        int rows = args.staged_stores ? __shfl_sync(~0u, at.count, 0) : BLOCK_M;
        if (HEIGHTS > 2 && rows <= LOOP_HEIGHT(BLOCK_M, 2))
            take_tile<2>(all, at, columns, reader, parity, lane);
        else if (HEIGHTS > 1 && rows <= LOOP_HEIGHT(BLOCK_M, 1))
            take_tile<1>(all, at, columns, reader, parity, lane);
        else if (HEIGHTS > 3 && rows <= LOOP_HEIGHT(BLOCK_M, 3))
            take_tile<3>(all, at, columns, reader, parity, lane);
        else
            take_tile<0>(all, at, columns, reader, parity, lane);
        barrier_arrive(&header().table_empty);
        parity ^= 1;
    });
    if (STAGING_BYTES && lane == 0)
        wait_for_box_stores();
}

// Weights do not wait for the previous kernel.
DEVICE void produce(const tma_args &all, int warp, int lane) {
    if (warp != 0)
        wait_for_previous_kernel();
    if (warp == 0) {
        if (elect_one())
            load_weight_stages(all, header().ring.full, header().ring.empty);
    } else if (warp == 1) {
        if (elect_one())
            load_token_stages<true>(all, header().ring.full, header().ring.empty);
    } else if (X_GROUP_SCALES && warp == 2) {
        load_group_scales(all.gemm, lane);
    } else {
        load_tables(all.gemm, threadIdx.x % TABLE_THREADS);
    }
    __syncwarp();
    if (all.gemm.split_k > 1)
        wait_in_cluster();
}

// Blocks that share loads must each be alive, with barriers set up, for as long as the other works.
DEVICE void meet_neighbour(const gemm_args &args) {
    if (args.cluster_n > 1) {
        arrive_in_cluster();
        wait_in_cluster();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_wgmma(const __grid_constant__ tma_args all) {
    const gemm_args &args = all.gemm;
    int warp = uniform_warp(), lane = threadIdx.x % 32;
    if (!GROUPED && args.prefetch_bytes) {
        int2 position = banded_position(args, cluster_index(), row_tile_count(args));
        prefetch_weights(args, column_in_cluster(args, position.y), warp, lane);
    }
    if (warp == CONSUMER_WARPS && elect_one()) {
        prefetch_map(all.weights);
        if (args.m >= BLOCK_M || GROUPED)
            prefetch_map(all.x);
        if (args.short_rows)
            prefetch_map(all.short_x);
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
        barrier_init(&header().table_full, TABLE_THREADS);
        barrier_init(&header().table_empty, 32 * CONSUMER_WARPS);
        barrier_init(&header().inbox_full, 1);
        for (int stage = 0; X_GROUP_SCALES && stage < MAX_STAGES; stage++)
            barrier_init(&header().scales_empty[stage], 32 * CONSUMER_WARPS);
    }
    start_ring(header().ring, X_GROUP_SCALES ? 34 : 2, CONSUMER_WARPS * args.cluster_n, warp,
               THREADS / 32);
    publish_barriers();
    wait_for_tiles(args);
    __syncthreads();
    meet_neighbour(args);
    if (args.split_k > 1)
        arrive_in_cluster();

    if (warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        wait_for_previous_kernel();
        consume(all, warp, lane);
        meet_neighbour(args);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        produce(all, warp - CONSUMER_WARPS, lane);
        meet_neighbour(args);
    }
}
