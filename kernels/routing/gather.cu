// Sorts rows of activations by expert, for main loops whose copies cannot gather. A block takes
// one.
#include "common/base.cuh"
#include "routing/args.h"

extern "C" __global__ void __launch_bounds__(GATHER_THREADS)
    nibble_gather(const __grid_constant__ gather_args args) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (blockIdx.x >= *args.routed_rows)
        return;
    const uint4 *from =
        (const uint4 *)(args.from + args.order[blockIdx.x] / args.top_k * args.from_stride);
    uint4 *to = (uint4 *)(args.to + blockIdx.x * args.row_bytes);
    constexpr int BATCH = 4;
    for (i64 first = threadIdx.x; first < args.row_bytes / 16; first += BATCH * GATHER_THREADS) {
        uint4 pieces[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * GATHER_THREADS < args.row_bytes / 16)
                pieces[i] = from[first + i * GATHER_THREADS];
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * GATHER_THREADS < args.row_bytes / 16)
                to[first + i * GATHER_THREADS] = pieces[i];
        }
    }
}
