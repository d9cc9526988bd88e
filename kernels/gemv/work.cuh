// What a block of a gemv kernel takes: the same weight tiles of one or several slots' experts.
// It reads the ids itself, or one token's logits, so no routing kernel comes first. A live slot is
// one with a local expert.
//
// A run is one weight tile of one live slot. The block's runs, slot after slot, make one sequence
// of steps of BLOCK_K columns, of which each warp takes an equal share, wherever that starts and
// ends:
//
//     runs       | 0              | 1              | 2              |
//     warps      | 0         | 1         | 2         | 3            |
//     partials   | 0         | 1  | 2    | 3       |4| 5            |
//
// A warp's part of a run is so the partial sum numbered warp + run.
//
// Shared memory is [header][each warp's ring of steps][a row of operands for each slot].
// With SUMS_SLOTS a block takes every live slot of its group, and otherwise one.
#pragma once

#include "gemv/args.h"
#include "routing/choice.cuh"
#include "routing/ids.cuh"
#include "tma/async.cuh"

constexpr int STEP_CHUNKS = BLOCK_K / CHUNK_K, STEP_BYTES = STEP_CHUNKS * CHUNK_BYTES;

// Hopper's mma.sync multiplies FP8 as F16, so on that route a row's operands are kept widened. Any
// group scale follows each step's.
constexpr bool WIDENS_FP8 = OPERAND == OPERAND_E4M3, STEP_SCALES = WIDENS_FP8 && FLOAT_GROUPS;
constexpr int OPERAND_STEP_BYTES = 2 * BLOCK_K + 16 * STEP_SCALES;

struct gemv_header {
    float2 partials[GEMV_RUNS + GEMV_WARPS][8]; // of channels 2g and 2g + 1
    u64 full[GEMV_WARPS][GEMV_STAGES];
    u32 amax[GEMV_GROUP_SLOTS];
    int chosen[GEMV_GROUP_SLOTS];
};
static_assert(sizeof(gemv_header) == HEADER_BYTES && THREADS == 32 * GEMV_WARPS &&
                  STAGE_BYTES == GEMV_WARPS * STEP_BYTES,
              "the planner's block");

extern __shared__ __align__(128) u8 shared[];

DEVICE gemv_header &header() { return *(gemv_header *)shared; }
DEVICE u8 *ring_of(const gemm_args &gemm, u32 warp) {
    return shared + HEADER_BYTES + warp * gemm.stages * STEP_BYTES;
}
DEVICE u8 *staged_rows(const gemm_args &gemm) { return ring_of(gemm, GEMV_WARPS); }

// Exact for dividends below 2^20, and a quarter of the latency of an integer division. Most of
// those here come before the first load of weights.
DEVICE u32 quotient(u32 a, u32 b) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"((float)b));
    return (a + 0.5f) * reciprocal;
}

DEVICE u32 run_steps(const gemm_args &gemm) { return divide_up(gemm.chunks, STEP_CHUNKS); }

// The block's runs, and where a warp's share of them starts.
struct block_work {
    u32 live, own;           // its slots; and without SUMS_SLOTS, which of the group's it has
    u32 slot, x_row, expert; // with SUMS_SLOTS, lane j has those of live slot j
    u32 first_tile, tiles;   // it may have none
    u32 share;               // of a warp, in steps

    u32 run, step, live_index, tile;
    int steps;
};

// The group has `live` slots, of which lane j has the jth.
DEVICE block_work divide_work(const gemm_args &gemm, u32 live, u32 slot, u32 warp) {
    block_work w = {live, 0, slot, slot};
    u32 block = blockIdx.y, blocks = gridDim.y;
    if (!SUMS_SLOTS) {
        blocks = quotient(blocks, max(live, 1));
        w.own = quotient(block, blocks);
        block = w.own < live ? block - w.own * blocks : blocks;
        w.live = 1;
        w.slot = __shfl_sync(~0u, slot, w.own);
        w.x_row = uniform(w.slot / gemm.top_k);
    }
    u32 all = divide_up(gemm.n, 16), each = quotient(all + blocks - 1, blocks);
    w.first_tile = min(block * each, all);
    w.tiles = min(each, all - w.first_tile);
    u32 steps = w.live * w.tiles * run_steps(gemm);
    w.share = divide_up(steps, GEMV_WARPS);

    u32 first = warp * w.share;
    w.run = uniform(quotient(first, run_steps(gemm)));
    w.step = first - w.run * run_steps(gemm);
    w.live_index = SUMS_SLOTS ? uniform(quotient(w.run, max(w.tiles, 1))) : 0;
    w.tile = w.run - w.live_index * w.tiles;
    w.steps = uniform(min((int)w.share, (int)(steps - first)));
    return w;
}

// Every warp reads the group's ids for itself. Every slot is usually live, so the work is divided
// on that guess while they are on their way. Each division is shown to divided(work).
template <typename Divided>
DEVICE block_work find_work(const gemv_args &args, u32 warp, Divided divided) {
    u32 lane = threadIdx.x % 32, first = blockIdx.x * args.group_slots;
    u32 slots = min(args.group_slots, args.gemm.m - first);
    const u8 *logits = args.choice.logits;
    i64 id = logits ? 0 : routing_at(args.ids, first + min(lane, slots - 1));
    block_work work = divide_work(args.gemm, slots, first + lane, warp);
    divided(work);
    if (logits) {
        if (warp == 0)
            header().chosen[lane] = choose_ids(args.choice, logits);
        __syncthreads();
        id = header().chosen[lane];
    }
    u32 expert = expert_of(args.ids, narrow_id(id));
    u32 mask = __ballot_sync(~0u, lane < slots && expert < args.ids.experts);
    if (__popc(mask) < slots) {
        u32 from = 0; // the lane with this lane's live slot
        UNROLL for (u32 step = 16; step > 0; step /= 2) {
            from += __popc(mask & ~(~0u << from + step)) <= lane ? step : 0;
        }
        expert = __shfl_sync(~0u, expert, from);
        work = divide_work(args.gemm, __popc(mask), first + from, warp);
        divided(work);
    }
    work.expert = SUMS_SLOTS ? expert : __shfl_sync(~0u, expert, work.own);
    return work;
}

// A field of a live slot. Whole warps call it.
DEVICE u32 of_slot(u32 field, u32 live_index) {
    return SUMS_SLOTS ? __shfl_sync(~0u, field, live_index) : field;
}
