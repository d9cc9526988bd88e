// A block adds up one token's results, each times its router weight, in FP32 and in slot order.
#include "moe/rows.cuh"

constexpr int BATCH = 4; // rows in flight

DEVICE void add_batch(const moe_sum_args &args, u32 first, u32 end, i64 at, float2 (&sums)[4]) {
    int positions[BATCH];
    float weights[BATCH];
    piece rows[BATCH] = {};
    UNROLL for (int i = 0; i < BATCH; i++) {
        positions[i] = first + i < end ? args.positions[first + i] : -1;
        weights[i] = first + i < end && args.weights ? args.weights[first + i] : 1.0f;
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
        if (positions[i] >= 0)
            rows[i] = load_aligned(args.results + positions[i] * args.results_stride + at);
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
        float weight = positions[i] >= 0 ? weights[i] : 0.0f; // an unused one may be NaN
        UNROLL for (int word = 0; word < 4; word++) {
            float2 v = widen(rows[i].words[word], OUT_TYPE);
            sums[word].x = fmaf(weight, v.x, sums[word].x);
            sums[word].y = fmaf(weight, v.y, sums[word].y);
        }
    }
}

extern "C" __global__ void __launch_bounds__(MOE_ROW_THREADS, 2)
    nibble_moe_sum(const __grid_constant__ moe_sum_args args) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    u32 token = blockIdx.x, end = (token + 1) * args.top_k;
    NO_UNROLL for (i64 at = 16 * threadIdx.x; at < args.y.bytes; at += 16 * blockDim.x) {
        float2 sums[4] = {};
        NO_UNROLL for (u32 first = token * args.top_k; first < end; first += BATCH) {
            add_batch(args, first, end, at, sums);
        }
        piece total;
        UNROLL for (int word = 0; word < 4; word++) {
            total.words[word] = narrow(sums[word], OUT_TYPE);
        }
        store_piece(args.y, token, at, total);
    }
}
