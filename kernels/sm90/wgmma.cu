// Hopper, many rows: TMA fills a ring, and warpgroups decode weights into wgmma's register operand.
#include "common/packing.cuh"
#include "sm90/heights.h"

#if OPERAND_BYTES(OPERAND) == 1 && (W_FLOAT_SCALES || X_GROUP_SCALES)
#include "sm90/wgmma_stage_loop.cuh"
#else
#include "sm90/wgmma_loop.cuh"
#endif

DEVICE void load_group_scales(const gemm_args &args, int lane) {
    ring_cursor cursor = {0, 1};
    for_each_tile(args, [&](const tile &at, int first, int columns) {
        look_up_scale_rows(args, at);
        NO_UNROLL for (int index = first; index < first + divide_up(columns, BLOCK_K);
                       index++, advance(cursor, args.stages)) {
            float *to = (float *)(stage_at(cursor.stage) + LOADED_BYTES);
            barrier_wait(&header().scales_empty[cursor.stage], cursor.parity);
            NO_UNROLL for (int token = lane; token < at.count; token += 32) {
                const float *row =
                    INDEXED ? (const float *)row_of(scale_rows(), token)
                            : args.x_group_scales + (at.first + token) * args.x_group_stride;
                copy_small<4>(to + token, row + index);
            }
            barrier_arrive_after_copies(&header().ring.full[cursor.stage]);
        }
    });
    wait_for_own_copies();
}

// Each height has its own stores: were the sums to meet, ptxas would run out of registers.
template <int HEIGHT>
DEVICE void take_tile(const tma_args &all, const tile &at, int columns, weight_reader &reader,
                      int parity, int lane) {
    constexpr int TOKENS = LOOP_HEIGHT(BLOCK_M, HEIGHT < HEIGHTS ? HEIGHT : 0);
    float totals[TILES][SUMS];
    multiply_tile<TOKENS>(totals, all.gemm, reader, columns, lane);
    barrier_wait(&header().table_full, parity);
    store_tile<TOKENS>(all, header().table, at, totals);
}

DEVICE void consume(const tma_args &all, int warp, int lane) {
    const gemm_args &args = all.gemm;
    weight_reader reader = start_reading_weights(args, warp, lane);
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
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_wgmma(const __grid_constant__ tma_args all) {
    run_block<X_GROUP_SCALES>(
        all, [&](int warp, int lane) { consume(all, warp, lane); },
        [&](int lane) { load_group_scales(all.gemm, lane); });
}
