// Top-k and softmax. A warp takes one token.
#include "routing/choice.cuh"

extern "C" __global__ void __launch_bounds__(CHOOSE_THREADS)
    nibble_moe_choose(const __grid_constant__ choose_args args) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    write_choice(args, blockIdx.x * (CHOOSE_THREADS / 32) + threadIdx.x / 32);
}
