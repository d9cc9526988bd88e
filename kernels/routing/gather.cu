// Sorts rows of activations by expert, for main loops whose copies cannot gather. A block reads one
// token's row, and writes it for each of its slots.
#include "common/base.cuh"
#include "routing/args.h"

constexpr int BATCH = 4; // loads in flight

extern "C" __global__ void __launch_bounds__(GATHER_THREADS)
    nibble_gather(const __grid_constant__ gather_args args) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const uint4 *from = (const uint4 *)(args.from + blockIdx.x * args.from_stride);
    u32 first_slot = blockIdx.x * args.top_k, end = min(first_slot + args.top_k, (u32)args.m);
    for (i64 first = threadIdx.x; first < args.row_bytes / 16; first += BATCH * GATHER_THREADS) {
        uint4 pieces[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * GATHER_THREADS < args.row_bytes / 16)
                pieces[i] = from[first + i * GATHER_THREADS];
        }
        NO_UNROLL for (u32 slot = first_slot; slot < end; slot++) {
            int position = args.positions[slot];
            uint4 *to = (uint4 *)(args.to + position * args.row_bytes);
            UNROLL for (int i = 0; i < BATCH; i++) {
                if (position >= 0 && first + i * GATHER_THREADS < args.row_bytes / 16)
                    to[first + i * GATHER_THREADS] = pieces[i];
            }
        }
    }
}
