// Hopper, many rows of FP8 times FP8: weights that need no decoding, which wgmma reads from shared
// memory as they were packed.
#include "sm90/wgmma_ss_output.cuh"

DEVICE void consume(const tma_args &all, int warp, int lane) {
    const gemm_args &args = all.gemm;
    operand_reader reader = start_reading_operands(args, warp, lane);
    int parity = 0;
    for_each_tile(args, [&](const tile &at, int, int columns) {
        float totals[PIECES][SUMS] = {};
        int rows = uniform(at.count), steps = divide_up(columns, BLOCK_K);
        if (piece_token(warp, PIECES - 1) < rows)
            multiply_tile<PIECES>(totals, args, reader, steps);
        else if (ROW_PIECES > WARPGROUPS && piece_token(warp, 0) < rows)
            multiply_tile<1>(totals, args, reader, steps);
        else
            multiply_tile<0>(totals, args, reader, steps);
        barrier_wait(&header().table_full, parity);
        store_tile(all, header().table, at, totals);
        barrier_arrive(&header().table_empty);
        parity ^= 1;
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_wgmma_ss(const __grid_constant__ tma_args all) {
    start_scale_ring();
    run_block<SCALED>(
        all, [&](int warp, int lane) { consume(all, warp, lane); },
        [&](int lane) { load_scales(all.gemm, lane); });
}
