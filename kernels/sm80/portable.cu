// Any tensor-core GPU: 16-bit and INT8 mma.sync, over cp.async from sm80 on and ordinary loads on
// sm75.
#include "mma/mma_tile.cuh"
#include "mma/pipeline.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_portable(const __grid_constant__ gemm_args args) {
    main_loop(args);
}
