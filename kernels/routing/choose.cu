// Top-k and softmax. A warp takes one token.
#include "routing/choice.cuh"

extern "C" __global__ void __launch_bounds__(MOE_CHOOSE_THREADS)
    nibble_moe_choose(const __grid_constant__ moe_routing_args args) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    u32 token = blockIdx.x * (MOE_CHOOSE_THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (token >= args.tokens)
        return;
    choice own = choose(args, token);
    if (lane < args.top_k) {
        args.chosen_ids[token * args.top_k + lane] = own.id;
        args.chosen_weights[token * args.top_k + lane] = own.weight;
    }
}
