// Gives each slot its position among rows sorted by expert. Block e looks after expert e, and one
// more after the slots with no expert. Each reads every id, so blocks share nothing and no counter
// needs clearing.
//
// The order of rows within an expert varies from run to run; no row's result depends on it.
#include "routing/choice.cuh"

extern "C" __global__ void __launch_bounds__(MOE_SORT_THREADS)
    nibble_moe_sort(const __grid_constant__ moe_routing_args args) {
    __shared__ u32 offset, placed;
    if (threadIdx.x == 0)
        offset = placed = 0;
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel();

    u32 slots = args.tokens * args.top_k, own = blockIdx.x, before = 0, found = 0;
    for_each_slot(args, slots, MOE_SORT_THREADS, [&](u32, u32 expert) {
        before += expert < own;
        found += expert == own;
    });
    before = lanes_count(before);
    if (threadIdx.x % 32 == 0)
        atomicAdd(&offset, before);
    u32 position = atomicAdd(&placed, found); // this thread's slots follow one another
    __syncthreads();

    position += offset;
    if (threadIdx.x == 0)
        args.offsets[own] = offset;
    for_each_slot(args, slots, MOE_SORT_THREADS, [&](u32 slot, u32 expert) {
        if (expert == own)
            args.positions[slot] = own < args.experts ? (int)position++ : -1;
    });
}
