// Hopper, many rows: TMA fills a ring, and warpgroups decode weights into wgmma's register operand.
//
// Blocks are persistent. A cluster either shares each load of activations between neighbouring
// column tiles (cluster_n), or splits the K of a single tile (split_k).
//
// Shared memory is [header][ring][output staging or inbox]. A stage ends with a group scale per
// token.
#include "sm90/heights.h"
#include "sm90/wgmma_instruction.cuh"
#include "sm90/wgmma_output.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;

// Decoding alternates between two sets of registers, each feeding one batch of wgmmas.
constexpr int BATCH_STEPS = TILES == 1 && SLABS % 2 == 0 && STEP_K == 16 ? 4 : 2;
constexpr int BATCHES = 4 * SLABS / BATCH_STEPS;

// Short tiles cannot hide a load's latency, and have the registers to load a whole stage at once.
constexpr int SUM_REGISTERS = TILES * SUMS * (STEP_K / 16);
constexpr bool SHORT = STEP_K == 16 ? BLOCK_M <= 64 : BLOCK_M <= (TILES == 1 ? 128 : 32);
constexpr bool ROOMY =
    SHORT && SUM_REGISTERS + 88 <= CONSUMER_REGISTERS && W_BITS <= 4 && !W_FLOAT_SCALES;
constexpr int UNITS_AT_ONCE = ROOMY ? BLOCK_K / 64 : 1;

// The 8-bit tensor cores keep few bits, so their sums are added into FP32 at intervals, which is
// also where scales of 128 columns apply. Every 512 columns is too seldom: sums of one sign and
// varied sizes then come out 0.55% low.
constexpr bool W_GROUP_SCALES = OPERAND_BYTES(OPERAND) == 1 && W_FLOAT_SCALES;
constexpr bool GROUP_SCALES = W_GROUP_SCALES || X_GROUP_SCALES;
constexpr int INTERVAL = GROUP_SCALES ? 128 : 256;
constexpr bool ONE_STAGE_INTERVAL = OPERAND_BYTES(OPERAND) == 1 && BLOCK_K == INTERVAL;

struct wgmma_header {
    ring_barriers ring;
    u64 table_full, table_empty, inbox_full;
    u64 scales_empty[X_GROUP_SCALES ? MAX_STAGES : 1]; // every consumer thread arrives
    epilogue_table table;
};
static_assert(sizeof(wgmma_header) <= HEADER_BYTES && HEADER_BYTES % 1024 == 0, "header size");
static_assert(LOADED_BYTES + X_GROUP_SCALES * 4 * BLOCK_M <= STAGE_BYTES, "stage size");
static_assert(STAGE_BYTES % 1024 == 0 && BATCHES % 2 == 0, "stage shape");
static_assert(!GROUP_SCALES || BLOCK_K == 128, "a stage is one scale group");

DEVICE wgmma_header &header() { return *(wgmma_header *)shared; }

DEVICE void load_group_scales(const gemm_args &args, int lane) {
    ring_cursor cursor = {0, 1};
    for_each_tile(args, [&](const tile &at, int first, int columns) {
        NO_UNROLL for (int index = first; index < first + divide_up(columns, BLOCK_K);
                       index++, advance(cursor, args.stages)) {
            u32 to = shared_address(stage_at(cursor.stage) + LOADED_BYTES);
            barrier_wait(&header().scales_empty[cursor.stage], cursor.parity);
            NO_UNROLL for (int token = lane; token < at.count; token += 32) {
                const float *row =
                    args.x_group_scales + x_row_of(args, at.first + token) * args.x_group_stride;
                asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to + 4 * token),
                             "l"(row + index)
                             : "memory");
            }
            barrier_arrive_after_copies(&header().ring.full[cursor.stage]);
        }
    });
    wait_for_own_copies();
}

constexpr int TABLE_THREADS = X_GROUP_SCALES ? 32 : 64;

DEVICE void load_tables(const gemm_args &args, int thread) {
    int parity = 1;
    for_each_tile(args, [&](const tile &at, int, int) {
        barrier_wait(&header().table_empty, parity);
        fill_epilogue_table<TABLE_THREADS>(header().table, args, at, true, DECODE_SHIFT, thread);
        barrier_arrive(&header().table_full);
        parity ^= 1;
    });
}

// A stage is free once every block that its activations are copied to has finished with it, so a
// warp's first cluster_n lanes each tell one block.
struct ring_reader {
    ring_cursor cursor;
    u32 empty;            // cluster address of that block's barriers, or 0 in the other lanes
    lane_offsets weights; // of the warp's first tile, in a stage
};

DEVICE ring_reader start_reading(const gemm_args &args, int warp, int lane) {
    u32 rank = args.cluster_n > 1 ? lane % 2 : cluster_rank();
    u32 empty = lane < args.cluster_n ? address_in_block(header().ring.empty, rank) : 0;
    u32 weights = WEIGHTS_OFFSET + weight_tile_of(warp, 0) * TILE_BYTES;
    return {{0, 0}, kept(empty), kept(offsets_of(0, lane, weights))};
}

DEVICE void release_stage(const ring_reader &reader, int stage, bool wanted = true) {
    barrier_arrive_in_cluster(reader.empty + 8 * stage, wanted && reader.empty);
}

DEVICE lane_weights weights_in(const ring_reader &reader, int stage, int i, int unit) {
    return load_weights(stage_at(stage) + 4 * i * TILE_BYTES, unit, reader.weights);
}

// Overwrites `sums` with the products of `columns` columns. Returns the last stage, still to be
// released.
template <int TOKENS, bool ENDS_EARLY>
DEVICE int multiply_stages(wgmma_sum (&sums)[TILES][SUMS], const gemm_args &args,
                           ring_reader &reader, int columns) {
    ring_cursor &cursor = reader.cursor;
    int held = 0, count = ONE_STAGE_INTERVAL ? 1 : divide_up(columns, BLOCK_K);
    __builtin_assume(count > 0);
    NO_UNROLL for (int index = 0; index < count; index++) {
        u32 tokens = (shared_address(stage_at(cursor.stage)) & 0x3FFFF) / 16;
        barrier_wait(&header().ring.full[cursor.stage], cursor.parity);
        lane_weights w[UNITS_AT_ONCE][TILES];
        UNROLL for (int batch = 0; batch < BATCHES; batch++) {
            constexpr int UNIT_STEPS = 64 / STEP_K;
            int first = batch * BATCH_STEPS, unit = first / UNIT_STEPS;
            if (ENDS_EARLY && batch > 0 && first * STEP_K >= columns)
                break; // the rest is zeros
            // No operand may be made before the last wait: until then, the wgmmas of the loop's
            // last turn can be reading its registers. 16-bit weights are operands as soon as they
            // load.
            if (first % (UNITS_AT_ONCE * UNIT_STEPS) == 0 || W_BITS == 16) {
                UNROLL for (int i = 0; i < UNITS_AT_ONCE * TILES; i++) {
                    w[i / TILES][i % TILES] =
                        weights_in(reader, cursor.stage, i % TILES, unit + i / TILES);
                }
            }
            u32 a[TILES][BATCH_STEPS][4];
            UNROLL for (int i = 0; i < TILES; i++) {
                lane_weights packed = w[unit % UNITS_AT_ONCE][i];
                if (W_BITS < 16) {
                    UNROLL for (u32 &word : packed.words) { pin(word); }
                }
                UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
                    decode_step(packed, (first + s) % UNIT_STEPS, a[i][s]);
                    UNROLL for (int j = 0; j < 4; j++) pin(a[i][s][j]);
                }
            }
            wgmma_begin();
            UNROLL for (int s = 0; s < BATCH_STEPS; s++) {
                int step = first + s, offset = step / 4 * SLAB_BYTES + step % 4 * 32;
                UNROLL for (int i = 0; i < TILES; i++)
                    wgmma<TOKENS>(sums[i], a[i][s], tokens + offset / 16, step > 0 || index > 0);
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
    UNROLL for (int i = 0; i < TILES * TOKENS / 2; i++) pin(sums[i % TILES][i / TILES]);
    return held;
}

template <int TOKENS>
DEVICE void promote(float (&totals)[TILES][SUMS], const wgmma_sum (&sums)[TILES][SUMS],
                    const ring_reader &reader, int stage, int lane) {
    const float2 *x_scales = (const float2 *)(stage_at(stage) + LOADED_BYTES) + lane % 4;
    UNROLL for (int i = 0; i < TILES; i++) {
        float w_scales[2] = {1.0f, 1.0f};
        if constexpr (W_GROUP_SCALES) {
            lane_weights w = weights_in(reader, stage, i, 0);
            UNROLL for (int row = 0; row < 2; row++) w_scales[row] =
                float_scale(stored_scale(w, 0, row));
        }
        UNROLL for (int j = 0; j < TOKENS / 2; j++) {
            float2 x = X_GROUP_SCALES ? x_scales[j / 4 * 4] : make_float2(1.0f, 1.0f);
            float scale = w_scales[j / 2 % 2] * (j % 2 ? x.y : x.x);
            totals[i][j] = fmaf(sums[i][j], scale, totals[i][j]);
        }
    }
}

// The first wgmma ignores them. But unset, every height's would be held in registers at once.
template <int TOKENS> DEVICE void define_sums(wgmma_sum (&sums)[TILES][SUMS]) {
    UNROLL for (int i = 0; HEIGHTS > 1 && i < TILES * TOKENS / 2; i++) {
        sums[i % TILES][i / TILES] = 0;
        pin(sums[i % TILES][i / TILES]);
    }
}

template <int TOKENS>
DEVICE void multiply_tile(float (&totals)[TILES][SUMS], const gemm_args &args, ring_reader &reader,
                          int columns, int lane) {
#if OPERAND_BYTES(OPERAND) == 2
    define_sums<TOKENS>(totals);
    release_stage(reader, multiply_stages<TOKENS, false>(totals, args, reader, columns));
#else
    wgmma_sum sums[TILES][SUMS];
    define_sums<TOKENS>(sums);
    UNROLL for (int i = 0; i < TILES * SUMS; i++) totals[i / SUMS][i % SUMS] = 0.0f;
    auto add_products = [&](int held) {
        if (!GROUP_SCALES)
            release_stage(reader, held);
        promote<TOKENS>(totals, sums, reader, held, lane);
        if (X_GROUP_SCALES)
            barrier_arrive(&header().scales_empty[held]);
        if (GROUP_SCALES) {
            sync_threads(2 + threadIdx.x / 128, 128); // every lane has read its scales
            release_stage(reader, held);
        }
    };
    // A long stage that K leaves mostly empty has its own code: branches would slow the others.
    constexpr int SHORT_END = BLOCK_K == 256 ? 192 : 0;
    NO_UNROLL for (; columns > SHORT_END; columns -= INTERVAL) {
        add_products(multiply_stages<TOKENS, false>(sums, args, reader, min(columns, INTERVAL)));
    }
    if (SHORT_END && columns > 0)
        add_products(multiply_stages<TOKENS, true>(sums, args, reader, columns));
#endif
}

// Each height has its own stores: were the sums to meet, the assembler would run out of registers.
template <int HEIGHT>
DEVICE void take_tile(const tma_args &all, const tile &at, int columns, ring_reader &reader,
                      int parity, int lane) {
    constexpr int TOKENS = LOOP_HEIGHT(BLOCK_M, HEIGHT < HEIGHTS ? HEIGHT : 0);
    float totals[TILES][SUMS];
    multiply_tile<TOKENS>(totals, all.gemm, reader, columns, lane);
    barrier_wait(&header().table_full, parity);
    store_tile<TOKENS>(all, header().table, &header().inbox_full, at, totals);
}

DEVICE void consume(const tma_args &all, int warp, int lane) {
    const gemm_args &args = all.gemm;
    ring_reader reader = start_reading(args, warp, lane);
    int parity = 0;
    for_each_tile(args, [&](const tile &at, int, int columns) {
        int rows = args.staged_stores ? __shfl_sync(~0u, at.count, 0) : BLOCK_M;
        if (HEIGHTS > 2 && rows <= LOOP_HEIGHT(BLOCK_M, 2))
            take_tile<2>(all, at, columns, reader, parity, lane);
        else if (HEIGHTS > 1 && rows <= LOOP_HEIGHT(BLOCK_M, 1))
            take_tile<1>(all, at, columns, reader, parity, lane);
        else if (HEIGHTS > 3 && rows <= LOOP_HEIGHT(BLOCK_M, 3))
            take_tile<3>(all, at, columns, reader, parity, lane);
        else
            take_tile<0>(all, at, columns, reader, parity, lane);
        barrier_arrive(&header().table_empty);
        parity ^= 1;
    });
    if (STAGING_BYTES && lane == 0)
        wait_for_box_stores();
}

// Weights do not wait for the previous kernel.
DEVICE void produce(const tma_args &all, int warp, int lane) {
    if (warp != 0)
        wait_for_previous_kernel();
    if (warp == 0) {
        if (elect_one())
            load_weight_stages(all, header().ring.full, header().ring.empty);
    } else if (warp == 1) {
        if (elect_one())
            load_token_stages(all, header().ring.full, header().ring.empty);
    } else if (X_GROUP_SCALES && warp == 2) {
        load_group_scales(all.gemm, lane);
    } else {
        load_tables(all.gemm, threadIdx.x % TABLE_THREADS);
    }
    __syncwarp();
    if (all.gemm.split_k > 1)
        wait_in_cluster();
}

// Blocks that share loads must each be alive, with barriers set up, for as long as the other works.
DEVICE void meet_neighbour(const gemm_args &args) {
    if (args.cluster_n > 1) {
        arrive_in_cluster();
        wait_in_cluster();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    nibble_wgmma(const __grid_constant__ tma_args all) {
    const gemm_args &args = all.gemm;
    int warp = uniform_warp(), lane = threadIdx.x % 32;
    if (!GROUPED && args.prefetch_bytes) {
        int2 position = banded_position(args, cluster_index(), row_tile_count(args));
        prefetch_weights(args, column_in_cluster(args, position.y), warp, lane);
    }
    if (warp == CONSUMER_WARPS && elect_one()) {
        prefetch_map(all.weights);
        prefetch_map(all.x);
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
        barrier_init(&header().table_full, TABLE_THREADS);
        barrier_init(&header().table_empty, 32 * CONSUMER_WARPS);
        barrier_init(&header().inbox_full, 1);
        for (int stage = 0; X_GROUP_SCALES && stage < MAX_STAGES; stage++)
            barrier_init(&header().scales_empty[stage], 32 * CONSUMER_WARPS);
    }
    start_ring(header().ring, X_GROUP_SCALES ? 34 : 2, CONSUMER_WARPS * args.cluster_n, warp,
               THREADS / 32);
    publish_barriers();
    wait_for_tiles(args);
    __syncthreads();
    meet_neighbour(args);
    if (args.split_k > 1)
        arrive_in_cluster();

    if (warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        wait_for_previous_kernel();
        consume(all, warp, lane);
        meet_neighbour(args);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        produce(all, warp - CONSUMER_WARPS, lane);
        meet_neighbour(args);
    }
}
