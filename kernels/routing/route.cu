// One block turns ids, offsets or counts into row tiles. Thread e looks after expert e.
//
// The order of rows within an expert varies from run to run; no row's result depends on it.
#include "routing/ids.cuh"
#include "routing/tile_table.cuh"

DEVICE i64 routing_at(const route_args &args, u32 index) {
    return args.wide_ids ? ((const i64 *)args.ids)[index] : ((const int *)args.ids)[index];
}

template <typename Visit> DEVICE void for_each_row(const route_args &args, Visit visit) {
    for_each_slot(args, args.m, blockDim.x, [&](u32 row, u32 expert) {
        if (expert < args.experts)
            visit(row, expert);
    });
}

DEVICE int clamp_row(i64 row, int m) { return max(min(row, (i64)m), 0ll); }

extern "C" __global__ void __launch_bounds__(ROUTE_MAX_THREADS)
    nibble_route(const __grid_constant__ route_args args) {
    __shared__ int cursors[ROUTE_MAX_THREADS];
    int expert = threadIdx.x, first = 0, count = 0;
    cursors[expert] = 0;
    let_next_kernel_start();
    if (!args.beside_input_pass)
        wait_for_previous_kernel();

    // With a thread for each row, one pass does.
    bool one_pass = args.m <= blockDim.x;
    int owner = args.experts, rank = 0;
    if (args.layout == ROUTE_INDEXED && one_pass) {
        owner = expert_of(args, threadIdx.x < args.m ? id_at(args, threadIdx.x) : -1);
        __syncthreads();
        rank = owner < args.experts ? atomicAdd(&cursors[owner], 1) : 0;
        __syncthreads();
        count = cursors[expert];
    } else if (args.layout == ROUTE_INDEXED) {
        __syncthreads();
        for_each_row(args, [&](u32, int to) { atomicAdd(&cursors[to], 1); });
        __syncthreads();
        count = cursors[expert];
    } else if (expert < args.experts && args.layout == ROUTE_CONTIGUOUS) {
        first = clamp_row(routing_at(args, expert), args.m);
        count = max(clamp_row(routing_at(args, expert + 1), args.m) - first, 0);
    } else if (expert < args.experts) {
        first = expert * args.m;
        count = clamp_row(routing_at(args, expert), args.m);
    }

    // Tiles in the high half, and rows, which only the indexed layout uses, in the low one.
    u64 tiles = tiles_for(args.table, count);
    u64 before = block_prefix(tiles << 32 | (args.layout == ROUTE_INDEXED ? count : 0));
    first += (u32)before;
    write_tiles(args.table, before >> 32, {expert, first, count}, args.experts);

    if (args.layout == ROUTE_INDEXED) {
        cursors[expert] = first;
        __syncthreads();
        if (owner < args.experts)
            args.order[cursors[owner] + rank] = threadIdx.x;
        if (!one_pass)
            for_each_row(args,
                         [&](u32 row, int to) { args.order[atomicAdd(&cursors[to], 1)] = row; });
    }
    wait_for_previous_kernel(); // the next kernel waits only for this one
}
