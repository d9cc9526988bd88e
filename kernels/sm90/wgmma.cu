// Hopper, many rows: TMA fills a ring, and warpgroups decode weights into wgmma's register operand.
//
// Blocks are persistent. A cluster either shares each load of activations between neighbouring
// column tiles (cluster_n), or splits the K of a single tile (split_k).
//
// Shared memory is [header][output staging][ring]. A stage is [slabs of tokens by 128 swizzled
// bytes][weight tile][chunks][a group scale per token].
#include "sm90/async.cuh"
#include "sm90/wgmma_instruction.cuh"

constexpr int WARPGROUPS = THREADS / 128 - 1, CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int TILES = BLOCK_N / 64 / WARPGROUPS; // of 64 channels, for each warpgroup
constexpr int SUMS = BLOCK_M / 2;
constexpr int SLAB_K = 4 * STEP_K, SLAB_BYTES = 128 * BLOCK_M, SLABS = BLOCK_K / SLAB_K;
constexpr int TILE_BYTES = BLOCK_K / CHUNK_K * CHUNK_BYTES;
constexpr int WEIGHTS_OFFSET = SLABS * SLAB_BYTES;
constexpr int LOADED_BYTES = WEIGHTS_OFFSET + WEIGHT_TILES * TILE_BYTES;

// Decoding alternates between two sets of registers, each feeding one batch of wgmmas.
constexpr int BATCH_STEPS = TILES == 1 && SLABS % 2 == 0 && STEP_K == 16 ? 4 : 2;
constexpr int BATCHES = 4 * SLABS / BATCH_STEPS;

// The 8-bit tensor cores keep few bits, so their sums are added into FP32 at intervals, which is
// also where scales of 128 columns apply.
constexpr bool W_GROUP_SCALES = OPERAND_BYTES(OPERAND) == 1 && W_FLOAT_SCALES;
constexpr bool GROUP_SCALES = W_GROUP_SCALES || X_GROUP_SCALES;
constexpr int INTERVAL_STAGES = GROUP_SCALES ? 1 : 512 / BLOCK_K;

struct wgmma_header {
    ring_barriers ring;
    u64 table_full, table_empty;
    epilogue_table table;
};
static_assert(sizeof(wgmma_header) <= HEADER_BYTES && HEADER_BYTES % 1024 == 0, "header size");
static_assert(LOADED_BYTES + X_GROUP_SCALES * 4 * BLOCK_M <= STAGE_BYTES, "stage size");
static_assert(STAGE_BYTES % 1024 == 0 && BATCHES % 2 == 0, "stage shape");
static_assert(!GROUP_SCALES || BLOCK_K == 128, "a stage is one scale group");

extern __shared__ __align__(1024) u8 shared[];

DEVICE wgmma_header &header() { return *(wgmma_header *)shared; }
DEVICE u8 *stage_at(int stage) {
    return shared + HEADER_BYTES + STAGING_BYTES + stage * STAGE_BYTES;
}

// Calls work(tile, first stage of K, number of stages) for each of this block's tiles.
template <typename Work> DEVICE void for_each_tile(const gemm_args &args, Work work) {
    int row_tiles = row_tile_count(args), columns = divide_up(args.n, BLOCK_N * args.cluster_n);
    int first = args.split_k > 1 ? cluster_rank() * args.k_per_split : 0;
    int count = divide_up(min(args.k_per_split, args.k - first), BLOCK_K);
    for (int index = cluster_index(); index < row_tiles * columns; index += cluster_count()) {
        int2 position = banded_position(index, row_tiles, columns);
        int column = position.y * args.cluster_n + (args.cluster_n > 1 ? cluster_rank() : 0);
        work(tile_at(args, position.x, column), first / BLOCK_K, count);
    }
}

DEVICE void load_operands(const wgmma_args &all) {
    const gemm_args &args = all.gemm;
    ring_cursor cursor = {0, 1};
    int share = args.cluster_n > 1 ? cluster_rank() * (BLOCK_M / args.cluster_n) : 0;
    for_each_tile(args, [&](const tile &at, int first, int count) {
        for (int index = first; index < first + count; index++, advance(cursor, args.stages)) {
            u8 *stage = stage_at(cursor.stage);
            u64 *full = &header().ring.full[cursor.stage];
            barrier_wait(&header().ring.empty[cursor.stage], cursor.parity);
            barrier_expect(full, LOADED_BYTES);
            load_box_4d(stage + WEIGHTS_OFFSET, all.weights, index * (TILE_BYTES / PIECE_BYTES),
                        at.channel / 16, at.expert, full);
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                u8 *to = stage + slab * SLAB_BYTES + 128 * share;
                int column = index * BLOCK_K + slab * SLAB_K;
                if (args.cluster_n > 1)
                    multicast_box(to, all.x, column, at.first + share, full, args.cluster_n);
                else
                    load_box(to, all.x, column, at.first, full);
            }
        }
    });
}

DEVICE void load_group_scales(const gemm_args &args, int lane) {
    ring_cursor cursor = {0, 1};
    for_each_tile(args, [&](const tile &at, int first, int count) {
        for (int index = first; index < first + count; index++, advance(cursor, args.stages)) {
            u32 to = shared_address(stage_at(cursor.stage) + LOADED_BYTES);
            barrier_wait(&header().ring.empty[cursor.stage], cursor.parity);
            _Pragma("unroll 1") for (int token = lane; token < at.count; token += 32) {
                const float *row =
                    args.x_group_scales + x_row_of(args, at.first + token) * args.x_group_stride;
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + 4 * token),
                             "l"(row + index)
                             : "memory");
            }
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
                             shared_address(&header().ring.full[cursor.stage]))
                         : "memory");
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

constexpr int TABLE_THREADS = 64;

DEVICE void load_tables(const gemm_args &args, int thread) {
    int parity = 1;
    for_each_tile(args, [&](const tile &at, int, int) {
        barrier_wait(&header().table_empty, parity);
        fill_epilogue_table(header().table, args, at, true, DECODE_SHIFT, thread, TABLE_THREADS);
        barrier_arrive(&header().table_full);
        parity ^= 1;
    });
}

// A stage is free once every block that its activations are copied to has finished with it, so a
// warp's first cluster_n lanes each tell one block.
struct ring_reader {
    ring_cursor cursor;
    u32 empty; // cluster address of that block's barriers, or 0 in the other lanes
};

DEVICE ring_reader start_reading(const gemm_args &args, int lane) {
    u32 rank = args.cluster_n > 1 ? lane % 2 : cluster_rank();
    u32 empty = address_in_block(header().ring.empty, rank);
    empty = lane < args.cluster_n ? empty : 0;
    pin(empty);
    return {{0, 0}, empty};
}

DEVICE void release_stage(const ring_reader &reader, int stage, bool wanted = true) {
    barrier_arrive_in_cluster(reader.empty + 8 * stage, wanted && reader.empty);
}

DEVICE int weight_tile_of(int warp, int i) { return (warp / 4 * TILES + i) * 4 + warp % 4; }

DEVICE const u8 *weights_in(const u8 *stage, int warp, int i) {
    return stage + WEIGHTS_OFFSET + weight_tile_of(warp, i) * TILE_BYTES;
}

// Overwrites `sums` with the products of `count` stages. Returns the last, still to be released.
DEVICE int multiply_stages(wgmma_sum (&sums)[TILES][SUMS], const gemm_args &args,
                           ring_reader &reader, int count, int warp, int lane) {
    ring_cursor &cursor = reader.cursor;
    int held = 0;
    __builtin_assume(count > 0);
    _Pragma("unroll 1") for (int index = 0; index < count; index++) {
        const u8 *stage = stage_at(cursor.stage);
        u32 tokens = (shared_address(stage) & 0x3FFFF) / 16;
        barrier_wait(&header().ring.full[cursor.stage], cursor.parity);
        lane_weights w[TILES];
        UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            constexpr int UNIT_STEPS = 64 / STEP_K;
            int first = batch * BATCH_STEPS;
            u32 a[TILES][BATCH_STEPS][4];
            UNROLL for (int i = 0; i < TILES; i++) {
                if (first % UNIT_STEPS == 0)
                    w[i] = load_weights(weights_in(stage, warp, i), first / UNIT_STEPS, lane);
                UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
                    decode_step(w[i], (first + s) % UNIT_STEPS, a[i][s]);
                    UNROLL for (int j = 0; j < 4; j++) pin(a[i][s][j]);
                }
            }
            wgmma_begin();
            UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
                int step = first + s, offset = step / 4 * SLAB_BYTES + step % 4 * 32;
                UNROLL for (int i = 0; i < TILES; i++)
                    wgmma(sums[i], a[i][s], tokens + offset / 16, step > 0 || index > 0);
            }
            wgmma_commit();
            // The batch before this one is done, and with it perhaps the stage before.
            wgmma_wait<1>();
            if (batch == 0)
                release_stage(reader, held, index > 0);
        }
        held = cursor.stage;
        advance(cursor, args.stages);
    }
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < TILES * SUMS; i++) pin(sums[i / SUMS][i % SUMS]);
    return held;
}

DEVICE void promote(float (&totals)[TILES][SUMS], const wgmma_sum (&sums)[TILES][SUMS],
                    const u8 *stage, int warp, int lane) {
    const float2 *x_scales = (const float2 *)(stage + LOADED_BYTES) + lane % 4;
    UNROLL for (int i = 0; i < TILES; i++) {
        float w_scales[2] = {1.0f, 1.0f};
        if constexpr (W_GROUP_SCALES) {
            lane_weights w = load_weights(weights_in(stage, warp, i), 0, lane);
            UNROLL for (int row = 0; row < 2; row++) w_scales[row] =
                float_scale(stored_scale(w, 0, row));
        }
        UNROLL for (int j = 0; j < SUMS; j++) {
            float2 x = X_GROUP_SCALES ? x_scales[j / 4 * 4] : make_float2(1.0f, 1.0f);
            float scale = w_scales[j / 2 % 2] * (j % 2 ? x.y : x.x);
            totals[i][j] = fmaf(sums[i][j], scale, totals[i][j]);
        }
    }
}

DEVICE void multiply_tile(float (&totals)[TILES][SUMS], const gemm_args &args, ring_reader &reader,
                          int count, int warp, int lane) {
#if OPERAND_BYTES(OPERAND) == 2
    release_stage(reader, multiply_stages(totals, args, reader, count, warp, lane));
#else
    wgmma_sum sums[TILES][SUMS];
    UNROLL for (int i = 0; i < TILES * SUMS; i++) totals[i / SUMS][i % SUMS] = 0.0f;
    _Pragma("unroll 1") for (; count > 0; count -= INTERVAL_STAGES) {
        int stages = GROUP_SCALES ? 1 : min(count, INTERVAL_STAGES);
        int held = multiply_stages(sums, args, reader, stages, warp, lane);
        if (!GROUP_SCALES)
            release_stage(reader, held);
        promote(totals, sums, stage_at(held), warp, lane);
        if (GROUP_SCALES) {
            __syncwarp();
            release_stage(reader, held);
        }
    }
#endif
}

DEVICE float4 fragment_of(const float *sums, int group) {
    return make_float4(sums[4 * group], sums[4 * group + 1], sums[4 * group + 2],
                       sums[4 * group + 3]);
}

// A box is [token][64 channels], swizzled like a slab.
template <bool TOKEN_FACTORS>
DEVICE void fill_box(u8 *box, const float *sums, int weight_tile, int lane) {
    const epilogue_table &table = header().table;
    channel_pair c = channels_at(table, 16 * weight_tile + lane / 4 * 2);
    UNROLL for (int j = 0; j < SUMS / 2; j++) {
        int row = lane % 4 * 2 + j % 2, token = j / 2 * 8 + row, first = j / 2 * 4 + j % 2;
        float2 v = finish_pair(c, make_float2(sums[first], sums[first + 2]),
                               TOKEN_FACTORS ? table.x_scale[token] : 1.0f,
                               TOKEN_FACTORS ? table.row_weight[token] : 1.0f);
        u8 *first_group = box + 128 * row + ((weight_tile % 4 * 32 + lane / 4 * 4) ^ 16 * row);
        ((u32 *)first_group)[j / 2 * 256] = round_pair(v);
    }
}

// Through shared memory, so that the next tile starts while the copy engine writes this one.
DEVICE void store_staged(const wgmma_args &all, const tile &at, const float (&totals)[TILES][SUMS],
                         int warp, int lane) {
    int warpgroup = warp / 4;
    bool leader = threadIdx.x % 128 == 0;
    u8 *boxes = shared + HEADER_BYTES + warpgroup * TILES * SLAB_BYTES;
    if (leader)
        wait_for_box_stores();
    sync_threads(2 + warpgroup, 128);
    UNROLL for (int i = 0; i < TILES; i++) {
        u8 *box = boxes + i * SLAB_BYTES;
        if (has_token_factors(all.gemm))
            fill_box<true>(box, totals[i], weight_tile_of(warp, i), lane);
        else
            fill_box<false>(box, totals[i], weight_tile_of(warp, i), lane);
        fence_for_copies();
        sync_threads(2 + warpgroup, 128);
        if (leader)
            store_box(all.y, at.channel + 64 * (warpgroup * TILES + i), at.first, box);
    }
}

// A split block has one tile, so its partial sums can take the ring's place.
DEVICE void store_split(const gemm_args &args, const tile &at, const float (&totals)[TILES][SUMS],
                        int warp, int lane) {
    float4 *partials = (float4 *)(shared + HEADER_BYTES);
    sync_threads(1, 32 * CONSUMER_WARPS);
    UNROLL for (int i = 0; i < TILES; i++) {
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++)
            partials[partial_index(0, weight_tile_of(warp, i), group, lane)] =
                fragment_of(totals[i], group);
    }
    sync_cluster();
    reduce_and_store<1>(args, header().table, at, partials, cluster_rank(), args.split_k, warp,
                        CONSUMER_WARPS);
}

DEVICE void consume(const wgmma_args &all, int warp, int lane) {
    const gemm_args &args = all.gemm;
    ring_reader reader = start_reading(args, lane);
    int parity = 0;
    for_each_tile(args, [&](const tile &at, int, int count) {
        float totals[TILES][SUMS];
        multiply_tile(totals, args, reader, count, warp, lane);
        barrier_wait(&header().table_full, parity);
        parity ^= 1;
        if (args.split_k > 1) {
            store_split(args, at, totals, warp, lane);
        } else if (STAGING_BYTES && args.staged_stores && (!GROUPED || at.count == BLOCK_M)) {
            store_staged(all, at, totals, warp, lane);
        } else {
            UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
                if (8 * group >= at.count)
                    break;
                UNROLL for (int i = 0; i < TILES; i++)
                    store_fragment(args, header().table, at, weight_tile_of(warp, i), group, lane,
                                   fragment_of(totals[i], group));
            }
        }
        barrier_arrive(&header().table_empty);
    });
    if (STAGING_BYTES && threadIdx.x % 128 == 0)
        wait_for_box_stores();
    if (args.split_k > 1 || args.cluster_n > 1)
        outlive_cluster();
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_wgmma(const __grid_constant__ wgmma_args all) {
    const gemm_args &args = all.gemm;
    int warp = uniform_warp(), lane = threadIdx.x % 32;
    if (threadIdx.x < args.stages) {
        barrier_init(&header().ring.full[threadIdx.x], X_GROUP_SCALES ? 33 : 1);
        barrier_init(&header().ring.empty[threadIdx.x], CONSUMER_WARPS * args.cluster_n);
        publish_barriers();
    } else if (threadIdx.x == 32) {
        barrier_init(&header().table_full, TABLE_THREADS);
        barrier_init(&header().table_empty, 32 * CONSUMER_WARPS);
    } else if (threadIdx.x == 64) {
        prefetch_map(all.weights);
        prefetch_map(all.x);
    }
    __syncthreads();
    if (args.cluster_n > 1)
        outlive_cluster();
    let_next_kernel_start();
    wait_for_previous_kernel();

    if (warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        consume(all, warp, lane);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (warp == CONSUMER_WARPS) {
            if (elect_one())
                load_operands(all);
        } else if (warp > CONSUMER_WARPS + 1) {
            load_tables(args, threadIdx.x % TABLE_THREADS);
        } else if (X_GROUP_SCALES) {
            load_group_scales(args, lane);
        }
    }
}
