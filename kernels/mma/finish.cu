// Adds up the parts of a K split that lie in the workspace, and applies the epilogue. A warp takes
// one fragment.
#include "common/decode.cuh"
#include "mma/partials.cuh"

static_assert(BLOCK_M == 8 && THREADS == 32 * WEIGHT_TILES, "a warp takes one fragment");

constexpr int AT_ONCE = 4; // parts in flight

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_finish(const __grid_constant__ gemm_args args) {
    __shared__ epilogue_table table;
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    let_next_kernel_start();
    wait_for_previous_kernel();
    NO_UNROLL for (int row = blockIdx.y; row < row_tile_count(args); row += gridDim.y) {
        tile at = tile_at(args, row, blockIdx.x);
        bool live = warp < live_weight_tiles(args, at);
        fill_epilogue_table<THREADS>(table, args, at, true, DECODE_SHIFT, threadIdx.x);
        float4 sums = {};
        NO_UNROLL for (int first = 0; live && first < args.split_k; first += AT_ONCE) {
            float4 parts[AT_ONCE] = {};
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                if (first + i < args.split_k)
                    parts[i] = *partial_at(args, at, first + i, 0, warp, lane);
            }
            UNROLL for (int i = 0; i < AT_ONCE; i++) add_to(sums, parts[i]);
        }
        __syncthreads();
        store_fragment(args, table, at, warp, lane, sums);
        __syncthreads();
    }
}
