// A layer's down multiplication and its sum in one kernel, after a gemv kernel's gate_up. A group
// is one token's slots, and a block takes the same channels of all of them.
//
// The ids or logits were complete before gate_up let this kernel start. So it sets itself up while
// memory is still idle, since under load each fetch of code takes microseconds. Its rings fill
// while gate_up finishes, and for narrow experts they then hold all of the weights. Requests that
// came earlier would hold up gate_up's own, so it first waits for `slot_clocks` for each live slot.
#define SUMS_SLOTS 1
#include "gemv/runs.cuh"

DEVICE float2 rounded(float2 v) {
    if (OUT_TYPE == FORMAT_F32)
        return v;
    u32 pair = round_pair(v);
    return make_float2(widen_float(pair & 0xFFFF, OUT_TYPE), widen_float(pair >> 16, OUT_TYPE));
}

// Lane j has live slot j's.
DEVICE float router_weight(const gemv_args &args, const block_work &work) {
    const float *given = args.gemm.epilogue.row_weights;
    u32 lane = threadIdx.x % 32;
    if (!args.choice.logits)
        return given && lane < work.live ? given[work.slot] : 1.0f;
    float weight = weigh_choice(args.choice, args.choice.logits, header().chosen[lane]);
    return __shfl_sync(~0u, weight, work.slot);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    nibble_moe_gemv_sum(const __grid_constant__ gemv_args args) {
    const gemm_args &gemm = args.gemm;
    const epilogue_params &e = gemm.epilogue;
    u32 warp = uniform_warp(), token = blockIdx.x;
    u32 started = clock();
    let_next_kernel_start();
    start_ring(gemm, warp);
    block_work work = find_work(args, warp, [](const block_work &) {});
    if (work.tiles == 0)
        return;
    float weight = router_weight(args, work);
    u32 channel = 16 * work.first_tile + 2 * threadIdx.x, pairs = 8 * work.tiles;
    bool stores = threadIdx.x < pairs;
    uint2 residual = load_residual(
        gemm, stores && e.residual ? e.residual + token * e.residual_stride : nullptr, channel);

    float2 *results = (float2 *)ring_of(gemm, 0); // [live slot][pair of channels]
    if (work.live) {
        own_run own = request_run(gemm, work);
        while ((u32)clock() - started < args.slot_clocks * work.live)
            __nanosleep(64);
        step_loader loader = fill_ring(gemm, work, warp);
        wait_for_previous_kernel();
        stage_rows(args, work, request_piece(args, work, threadIdx.x));
        float x_scale = scale_of_row(args, work, own.live_index);
        multiply_share(loader, gemm, work, warp);
        if (own.is_own)
            results[threadIdx.x] = rounded(finish_run(gemm, own, x_scale, 1.0f, {}));
        __syncthreads();
    } else {
        wait_for_previous_kernel();
    }

    if (32 * warp >= pairs)
        return;
    float2 sum = {};
    _Pragma("unroll 4") for (u32 j = 0; j < work.live; j++) {
        float2 v = results[j * pairs + min(threadIdx.x, pairs - 1)];
        float r = __shfl_sync(~0u, weight, j);
        sum = make_float2(fmaf(r, v.x, sum.x), fmaf(r, v.y, sum.y));
    }
    store_pair(gemm, stores ? e.y + token * e.y_stride : nullptr, channel,
               make_float2(sum.x + widen_float(residual.x, OUT_TYPE),
                           sum.y + widen_float(residual.y, OUT_TYPE)));
}
