// Hopper, a few routed rows: each slot is a matrix-vector product of its own, so an expert that two
// slots share is read twice. A group's blocks are divided evenly among its live slots.
#define SUMS_SLOTS 0
#include "gemv/runs.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    nibble_gemv(const __grid_constant__ gemv_args args) {
    const gemm_args &gemm = args.gemm;
    const epilogue_params &e = gemm.epilogue;
    u32 warp = uniform_warp();
    start_ring(gemm, warp);
    wait_for_previous_kernel();
    let_next_kernel_start();
    // X goes first: behind the weights, even a load from L2 takes microseconds.
    row_piece piece;
    block_work work = find_work(args, warp, [&](const block_work &guess) {
        if (guess.tiles)
            piece = request_piece(args, guess, threadIdx.x);
    });
    if (work.tiles == 0)
        return;

    step_loader loader = fill_ring(gemm, work, warp);
    stage_rows(args, work, piece);
    own_run own = request_run(gemm, work);
    i64 y_row = y_row_of(gemm, work.slot);
    float row_weight = e.row_weights ? e.row_weights[y_row] : 1.0f;
    uint2 residual = load_residual(
        gemm, RESIDUAL && e.residual ? e.residual + y_row * e.residual_stride : nullptr,
        own.channel);
    float x_scale = scale_of_row(args, work, 0);

    multiply_share(loader, gemm, work, warp);
    if (own.is_own)
        store_pair(gemm, e.y + y_row * e.y_stride, own.channel,
                   finish_run(gemm, own, x_scale, row_weight, residual));
}
