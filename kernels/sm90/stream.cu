// Hopper, few rows: one block streams BLOCK_N rows of weights through a ring of bulk copies.
//
// MMA_WARPS warps multiply. One more copies weights, and one activations: apart, so that weights
// are already on their way while the previous kernel finishes. A cluster splits K.
#include "common/mma_tile.cuh"
#include "sm90/async.cuh"

struct stream_header {
    ring_barriers ring;
    epilogue_table table;
};
static_assert(sizeof(stream_header) <= HEADER_BYTES, "the planner's header is too small");
static_assert(THREADS == 32 * (MMA_WARPS + 2) && BLOCK_M <= 32 && WEIGHT_TILES <= 32,
              "a lane copies one row or one weight tile");

// Lanes below `lanes` each copy their own run of `from`, `stage_bytes` at a time.
DEVICE void produce(ring_barriers &ring, int stages, u8 *to, const u8 *from, i64 bytes,
                    int stage_bytes, int lanes) {
    int lane = threadIdx.x % 32;
    ring_cursor cursor = {0, 1};
    for (i64 done = 0; done < bytes; done += stage_bytes, advance(cursor, stages)) {
        int part = min((i64)stage_bytes, bytes - done);
        barrier_wait(&ring.empty[cursor.stage], cursor.parity);
        if (lane == 0)
            barrier_expect(&ring.full[cursor.stage], lanes * part);
        __syncwarp();
        if (lane < lanes)
            copy_bulk(to + cursor.stage * STAGE_BYTES, from + done, part, &ring.full[cursor.stage]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_stream(const __grid_constant__ gemm_args args) {
    extern __shared__ __align__(128) u8 shared[];
    stream_header &header = *(stream_header *)shared;
    u8 *stages = shared + HEADER_BYTES;
    int warp = uniform_warp(), lane = threadIdx.x % 32;

    if (threadIdx.x < args.stages) {
        barrier_init(&header.ring.full[threadIdx.x], 2);
        barrier_init(&header.ring.empty[threadIdx.x], MMA_WARPS);
        publish_barriers();
    }
    let_next_kernel_start();
    if (GROUPED) {
        wait_for_previous_kernel();
        if (cluster_index() >= row_tile_count(args))
            return;
    }
    tile at = tile_at(args, cluster_index(), blockIdx.y);
    int rank = cluster_rank(), first_column = rank * args.k_per_split;
    int columns = min(args.k_per_split, args.x_cols - first_column);
    __syncthreads();

    if (warp == MMA_WARPS) {
        const u8 *from = chunks_of(args, at, lane) + (i64)(first_column / CHUNK_K) * CHUNK_BYTES;
        produce(header.ring, args.stages, stages + lane * TILE_BYTES, from,
                (i64)divide_up(columns, CHUNK_K) * CHUNK_BYTES, TILE_BYTES,
                live_weight_tiles(args, at));
        return;
    }
    wait_for_previous_kernel();
    if (warp > MMA_WARPS) {
        int row = x_row_of(args, at.first + min(lane, at.count - 1));
        produce(header.ring, args.stages, stages + X_OFFSET + lane * X_ROW_BYTES,
                args.x + row * args.x_stride + 2ll * first_column, 2ll * columns, 2 * BLOCK_K,
                at.count);
        return;
    }

    fill_epilogue_table(header.table, args, at, true, 0, threadIdx.x, 32 * MMA_WARPS);
    warp_sums sums = {};
    ring_cursor cursor = {0, 0};
    for (int left = columns; left > 0; left -= BLOCK_K, advance(cursor, args.stages)) {
        barrier_wait(&header.ring.full[cursor.stage], cursor.parity);
        multiply_stage(sums, stages + cursor.stage * STAGE_BYTES, left, warp, lane);
        __syncwarp();
        if (lane == 0)
            barrier_arrive(&header.ring.empty[cursor.stage]);
    }

    // The partial sums take the ring's place.
    sync_threads(1, 32 * MMA_WARPS);
    write_partials((float4 *)stages, sums, warp, lane);
    if (args.split_k > 1)
        sync_cluster();
    else
        sync_threads(1, 32 * MMA_WARPS);
    reduce_and_store<WARPS_K>(args, header.table, at, (float4 *)stages, rank, args.split_k, warp,
                              MMA_WARPS);
    if (args.split_k > 1)
        outlive_cluster();
}
