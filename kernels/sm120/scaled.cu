// RTX 50 and DGX Spark: block-scaled mma.sync over the portable kernel's pipeline.
#include "sm120/scaled_tile.cuh"

#include "mma/pipeline.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_scaled(const __grid_constant__ gemm_args args) {
    main_loop(args);
}
