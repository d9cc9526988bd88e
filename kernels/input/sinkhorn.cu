// A token has LANES lanes: the power of two that holds STREAMS. Lane s has row s of the
// combination, and lanes beyond the last row have zeros.
#include "input/norm_args.h"
#include "input/ptx.cuh"

DEVICE void divide_row(float (&row)[STREAMS], float epsilon, bool inside, float then_add) {
    float sum = 0.0f;
    UNROLL for (int d = 0; d < STREAMS; d++) sum += row[d];
    UNROLL for (int d = 0; d < STREAMS; d++) {
        row[d] = inside ? __fdividef(row[d], sum + epsilon) + then_add : 0.0f;
    }
}

DEVICE void divide_columns(float (&row)[STREAMS], float epsilon) {
    UNROLL for (int d = 0; d < STREAMS; d++) {
        float sum = row[d];
        UNROLL for (int step = 1; step < LANES; step *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, step);
        }
        row[d] = __fdividef(row[d], sum + epsilon);
    }
}

extern "C" __global__ void __launch_bounds__(SINKHORN_THREADS)
    nib_sinkhorn(const __grid_constant__ sinkhorn_args args) {
    let_next_kernel_start();
    u32 token = blockIdx.x * (SINKHORN_THREADS / LANES) + threadIdx.x / LANES;
    u32 source = threadIdx.x % LANES;
    bool inside = token < args.tokens && source < STREAMS;
    u32 first = inside ? source * STREAMS : 0;
    const float *logits = (const float *)(args.logits + (inside ? token : 0) * args.logits_stride);
    wait_for_previous_kernel();

    float row[STREAMS], largest = as_float(0xFF800000), scale = args.scale ? *args.scale : 1.0f;
    UNROLL for (int d = 0; d < STREAMS; d++) {
        row[d] = fmaf(scale, logits[first + d], args.bias ? args.bias[first + d] : 0.0f);
        largest = fmaxf(largest, row[d]);
    }
    UNROLL for (int d = 0; d < STREAMS; d++) row[d] = expf(row[d] - largest);
    divide_row(row, 0.0f, inside, args.epsilon);
    divide_columns(row, args.epsilon);
    NO_UNROLL for (int i = 1; i < args.iterations; i++) {
        divide_row(row, args.epsilon, inside, -0.0f);
        divide_columns(row, args.epsilon);
    }
    UNROLL for (int d = 0; d < STREAMS; d++) {
        if (inside)
            args.combination[(u64)token * (STREAMS * STREAMS) + first + d] = row[d];
    }
}
