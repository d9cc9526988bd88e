// B200 and B300: weights, scales and sums in tensor memory.
#include "sm100/main_loop.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_tcgen05(const __grid_constant__ tma_args all) {
    main_loop(all);
}
