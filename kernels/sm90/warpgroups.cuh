// A block of either wgmma kernel: one warpgroup fills a ring by TMA, and the others multiply.
//
// Blocks are persistent. A cluster either shares each load of activations between neighbouring
// column tiles (cluster_n), or each load of weights between row tiles, or splits the K of a single
// tile (split_k).
//
// With INDEXED, a block that shares no loads gathers its tokens: the warps of the two TMA threads
// then copy them, and all of their lanes arrive at full[s]. As in NVIDIA's own cp.async loops for
// wgmma, no proxy fence follows: a copy has reached shared memory when its arrival counts.
//
// Shared memory is [header][ring][output staging or inbox]. With X_GROUP_SCALES a stage ends with a
// scale for each token.
//
// The ring lets the three parties work on different stages, and on different tiles:
//
//     TMA threads   | load 0 | 1 | 2 | wait for empty[0] | load 3 | ... | the next tile's 0 | 1 | 2
//     consumers          | wait for full[0] | multiply 0 | multiply 1 | ... | store | multiply 0
//     table warps   | fill the epilogue's table | wait for table_empty              | fill the next
//
// The consumers need most of the registers, so setmaxnreg moves them from the producers: each keeps
// the host's CONSUMER_REGISTERS or PRODUCER_REGISTERS.
//
//     barrier        who arrives                                     who waits
//     full[s]        both TMA threads, their bytes, any scale lanes  consumers
//     empty[s]       each consumer warp, of every sharing block      both TMA threads
//     scales_empty   every consumer thread                           the scale warp
//     table_full     the table's threads                             consumers, before they store
//     table_empty    every consumer thread, after its stores         the table's threads
//     inbox_full     thread 0, and the other blocks' bytes           consumers
#pragma once

#include "sm90/gather_loads.cuh"
#include "sm90/split.cuh"
#include "sm90/wgmma_instruction.cuh"

constexpr int WARPGROUPS = THREADS / 128 - 1, CONSUMER_WARPS = 4 * WARPGROUPS;

// Of the last warpgroup. Those that are left fill the epilogue's table.
enum { WEIGHTS_WARP, TOKENS_WARP, SCALES_WARP };

struct wgmma_header {
#if INDEXED
    tile_queue queue;
#endif
    ring_barriers ring;
    u64 table_full, table_empty, inbox_full;
    u64 scales_empty[X_GROUP_SCALES ? MAX_STAGES : 1];
    epilogue_table table;
};

// With INDEXED, the rows of X follow, and then those of any group scales.
constexpr int COMMON_HEADER_BYTES =
    sizeof(wgmma_header) + INDEXED * (1 + X_SCALED) * sizeof(tile_rows);
static_assert(COMMON_HEADER_BYTES <= HEADER_BYTES && HEADER_BYTES % 1024 == 0, "header size");

DEVICE wgmma_header &header() { return *(wgmma_header *)shared; }

DEVICE tile_rows &x_rows() { return *(tile_rows *)(&header() + 1); }
DEVICE tile_rows &scale_rows() { return (&x_rows())[1]; }

DEVICE void look_up_scale_rows(const gemm_args &args, const tile &at) {
    if (INDEXED && X_SCALED)
        look_up_rows<1>(scale_rows(), args, at, args.x_group_scales, 4 * args.x_group_stride, 0);
}

DEVICE bool gathers(const gemm_args &args) { return INDEXED && args.gathers; }

// A stage is free once every block that its loads are copied to has finished with it, so a
// warp's first cluster_n lanes each tell one block.
struct ring_reader {
    ring_cursor cursor;
    u32 empty; // cluster address of that block's barriers, or 0 in the other lanes
};

DEVICE ring_reader start_reading(const gemm_args &args, int lane) {
    u32 rank = args.cluster_n > 1 ? lane % 2 : cluster_rank();
    return {{0, 0}, kept(lane < args.cluster_n ? address_in_block(header().ring.empty, rank) : 0)};
}

DEVICE void release_stage(const ring_reader &reader, int stage, bool wanted = true) {
    barrier_arrive_in_cluster(reader.empty + 8 * stage, wanted && reader.empty);
}

DEVICE float4 fragment_of(const float *sums, int group) {
    return make_float4(sums[4 * group], sums[4 * group + 1], sums[4 * group + 2],
                       sums[4 * group + 3]);
}

// Leaves whole sums in the fragments that this block owns, of the first `live`, and returns their
// range. The kernel's for_each_fragment calls visit(fragment, its four sums) for the warp's part of
// a parcel. A block that splits K has only one tile.
template <typename Totals>
DEVICE int2 exchange_partials(const gemm_args &args, int live, Totals &totals, int warp) {
    u64 *full = &header().inbox_full;
    wait_in_cluster(); // the other blocks have set up their barriers
    NO_UNROLL for (int other = 0; other < args.split_k - 1; other++) {
        parcel to = outgoing(args, live, shared, full, other);
        for_each_fragment(to, totals, warp,
                          [&](int f, float *sums) { send_fragment(to, f, fragment_of(sums, 0)); });
    }
    parcel own = incoming(args, live, shared, full, 0);
    if (threadIdx.x == 0)
        expect_parcels(args, own, full);
    barrier_wait(full, 0);
    NO_UNROLL for (int other = 0; other < args.split_k - 1; other++) {
        parcel from = incoming(args, live, shared, full, other);
        for_each_fragment(own, totals, warp, [&](int f, float *sums) {
            float4 v = received(from, f);
            sums[0] += v.x, sums[1] += v.y, sums[2] += v.z, sums[3] += v.w;
        });
    }
    return make_int2(own.first, own.end);
}

template <int TABLE_THREADS> DEVICE void load_tables(const gemm_args &args, int thread) {
    int parity = 1;
    for_each_tile(args, [&](const tile &at, int, int) {
        if (GROUPED) {
            thread = thread_number() % TABLE_THREADS;
            warm_epilogue_table<TABLE_THREADS>(args, at, thread);
        }
        barrier_wait(&header().table_empty, parity);
        fill_epilogue_table<TABLE_THREADS, GROUPED ? 2 : 4>(header().table, args, at, true,
                                                            DECODE_SHIFT, thread, args.wide_rows);
        barrier_arrive(&header().table_full);
        parity ^= 1;
    });
}

// Weights do not wait for the previous kernel.
template <bool SCALES, typename LoadScales>
DEVICE void produce(const tma_args &all, int warp, int lane, LoadScales load_scales) {
    constexpr int TABLE_THREADS = SCALES ? 32 : 64;
    if (warp != WEIGHTS_WARP || gathers(all.gemm))
        wait_for_previous_kernel();
    if (gathers(all.gemm) && warp < GATHER_WARPS) {
        gather_stages(all, x_rows(), header().ring, warp, lane);
    } else if (warp == WEIGHTS_WARP) {
        if (elect_one())
            load_weight_stages(all, header().ring.full, header().ring.empty);
    } else if (warp == TOKENS_WARP) {
        if (elect_one())
            load_token_stages<true>(all, header().ring.full, header().ring.empty);
    } else if (SCALES && warp == SCALES_WARP) {
        load_scales(lane);
    } else {
        load_tables<TABLE_THREADS>(all.gemm, threadIdx.x % TABLE_THREADS);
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

// The consumers call consume(warp, lane), and with SCALES one warp calls load_scales(lane).
template <bool SCALES, typename Consume, typename LoadScales>
DEVICE void run_block(const tma_args &all, Consume consume, LoadScales load_scales) {
    const gemm_args &args = all.gemm;
    int warp = uniform_warp(), lane = threadIdx.x % 32;
    if (!GROUPED && args.prefetch_bytes) {
        int2 position = banded_position(args, cluster_index(), row_tile_count(args));
        prefetch_weights(args, column_in_cluster(args, position.y), warp, lane);
    }
    if (warp == CONSUMER_WARPS && elect_one()) {
        prefetch_map(all.weights);
        if (args.m >= BLOCK_M || GROUPED)
            prefetch_map(all.x);
        if (args.short_rows)
            prefetch_map(all.short_x);
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
        barrier_init(&header().table_full, SCALES ? 32 : 64);
        barrier_init(&header().table_empty, 32 * CONSUMER_WARPS);
        barrier_init(&header().inbox_full, 1);
        if (INDEXED)
            start_queue(*(tile_queue *)shared);
        for (int stage = 0; X_GROUP_SCALES && stage < MAX_STAGES; stage++)
            barrier_init(&header().scales_empty[stage], 32 * CONSUMER_WARPS);
    }
    start_ring(header().ring, 1 + (gathers(args) ? 32 * GATHER_WARPS : 1) + 32 * X_GROUP_SCALES,
               CONSUMER_WARPS * args.cluster_n, warp, THREADS / 32);
    publish_barriers();
    load_grid(threadIdx.x, THREADS);
    wait_for_tiles(args);
    __syncthreads();
    meet_neighbour(args);
    if (args.split_k > 1)
        arrive_in_cluster();

    if (warp < CONSUMER_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        wait_for_previous_kernel();
        consume(warp, lane);
        if (STAGING_BYTES && lane == 0)
            wait_for_box_stores();
        meet_neighbour(args);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        produce<SCALES>(all, warp - CONSUMER_WARPS, lane, load_scales);
        meet_neighbour(args);
    }
}
