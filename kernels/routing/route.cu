// Turns ids, offsets or counts into row tiles. Thread e of each block looks after expert e.
//
// Ids are sorted by counting. Every block counts all of them for itself, and those before its own
// share apart, so that blocks share nothing and no counter needs clearing. The order of rows within
// an expert varies from run to run; no row's result depends on it.
#include "routing/choice.cuh"
#include "routing/ids.cuh"

DEVICE u64 warp_prefix(u64 value) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        u64 before = __shfl_up_sync(~0u, value, distance);
        value += threadIdx.x % 32 >= distance ? before : 0;
    }
    return value;
}

// The sum of `value` over the threads before this one.
DEVICE u64 block_prefix(u64 value) {
    __shared__ u64 warp_totals[32];
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    u64 within = warp_prefix(value);
    if (lane == 31)
        warp_totals[warp] = within;
    __syncthreads();
    return within - value + __shfl_sync(~0u, warp_prefix(lane < warp ? warp_totals[lane] : 0), 31);
}

DEVICE void write_tiles(const tile_table &table, i64 first_tile, u32 tiles, row_tile rows,
                        int experts) {
    // Offsets that overlap could ask for more tiles than there is room for.
    for (int i = 0; i < tiles && first_tile + i < table.capacity; i++)
        table.tiles[first_tile + i] = {rows.expert, rows.first + i * table.block_m,
                                       min(table.block_m, rows.count - i * table.block_m)};
    if (rows.expert == experts - 1) {
        table.count[0] = min(first_tile + tiles, (i64)table.capacity);
        table.count[1] = 0;
    }
}

// Calls visit(slot, expert) for this thread's slots of a range, with BATCH loads in flight.
template <int BATCH, typename Visit>
DEVICE void for_each_slot(const expert_ids &ids, u32 first, u32 end, Visit visit) {
    for (first += threadIdx.x; first < end; first += BATCH * blockDim.x) {
        int values[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            values[i] = narrow_id(routing_at(ids, min(first + i * blockDim.x, end - 1)));
        }
        UNROLL for (int i = 0; i < BATCH; i++) values[i] = expert_of(ids, values[i]);
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * blockDim.x < end)
                visit(first + i * blockDim.x, values[i]);
        }
    }
}

DEVICE int clamp_row(i64 row, int m) { return max(min(row, (i64)m), 0ll); }

extern "C" __global__ void __launch_bounds__(ROUTE_MAX_THREADS)
    nibble_route(const __grid_constant__ route_args args) {
    __shared__ int earlier[ROUTE_MAX_THREADS], later[ROUTE_MAX_THREADS];
    const expert_ids &ids = args.ids;
    int expert = threadIdx.x, first = 0, count = 0;
    u32 own_slots = blockIdx.x * args.share;
    bool indexed = args.layout == ROUTE_INDEXED;
    earlier[expert] = later[expert] = 0;
    __syncthreads();
    let_next_kernel_start();
    if (!args.beside_input_pass)
        wait_for_previous_kernel();

    if (args.choice.logits) {
        write_choice(args.choice, threadIdx.x / 32);
        __syncthreads();
    }
    if (indexed) {
        auto count_slot = [&](u32 slot, u32 owner) {
            if (owner < ids.experts)
                atomicAdd((slot < own_slots ? earlier : later) + owner, 1);
        };
        if (args.m <= blockDim.x)
            for_each_slot<1>(ids, 0, args.m, count_slot);
        else
            for_each_slot<8>(ids, 0, args.m, count_slot);
        __syncthreads();
        count = earlier[expert] + later[expert];
    } else if (expert < ids.experts && args.layout == ROUTE_CONTIGUOUS) {
        first = clamp_row(routing_at(ids, expert), args.m);
        count = max(clamp_row(routing_at(ids, expert + 1), args.m) - first, 0);
    } else if (expert < ids.experts) {
        first = expert * args.m;
        count = clamp_row(routing_at(ids, expert), args.m);
    }

    // Tiles in the high half, and rows, which only the indexed layout uses, in the low one.
    const tile_table &table = args.tables[blockIdx.x % 2];
    bool has_table = blockIdx.x < 2 && table.count;
    u64 tiles = has_table ? ((u32)count + table.block_m - 1) / table.block_m : 0;
    u64 before = block_prefix(tiles << 32 | (indexed ? count : 0));
    first += (u32)before;
    if (has_table)
        write_tiles(table, before >> 32, tiles, {expert, first, count}, ids.experts);

    if (indexed) {
        earlier[expert] += first;
        __syncthreads();
        u32 end = min(own_slots + args.share, args.m);
        for_each_slot<1>(ids, own_slots, end, [&](u32 slot, u32 owner) {
            int position = owner < ids.experts ? atomicAdd(&earlier[owner], 1) : -1;
            if (position >= 0)
                args.order[position] = slot;
            args.positions[slot] = position;
        });
    }
    const expert_prefetch &p = args.prefetch;
    if (p.share && count)
        prefetch_bytes(p.weights + expert * p.slice_bytes + blockIdx.x * p.share, p.share);
    wait_for_previous_kernel(); // the next kernel waits only for this one
}
