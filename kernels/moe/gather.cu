// A block reads one token's row, and writes it to the position of each of its slots.
//
// With ROUTES it is the layer's first kernel, for few slots: every block routes all of them for
// itself, which takes less time than a launch. One more block may write the multiplications' tiles,
// and those after it prefetch weights. With SCALED the rows are quantised, and their scales go with
// them.
#include "moe/rows.cuh"
#include "routing/choice.cuh"
#include "routing/tile_table.cuh"

struct token_slots {
    int position[32];
    float weight[32];
};

constexpr int WARPS = MOE_ROW_THREADS / 32; // under ROUTES

// Slots are ordered by expert, and then by their own number.
DEVICE u32 key_of(u32 expert, u32 slot) { return expert * MOE_FEW_SLOTS + slot; }

// A whole warp calls it.
DEVICE u32 keys_below(const u32 *keys, u32 slots, u32 key) {
    u32 count = 0;
    _Pragma("unroll 4") for (u32 slot = threadIdx.x % 32; slot < slots; slot += 32) {
        count += keys[slot] < key;
    }
    return lanes_count(count);
}

DEVICE void choose_all(const moe_routing_args &args, u32 *keys, token_slots &own) {
    u32 token = threadIdx.x / 32, lane = threadIdx.x % 32, slot = token * args.top_k + lane;
    if (token >= args.tokens)
        return;
    choice chosen = choose(args, token);
    if (lane >= args.top_k)
        return;
    keys[slot] = key_of(expert_of(args, chosen.id), slot);
    if (token == blockIdx.x)
        own.weight[lane] = args.chosen_weights[slot] = chosen.weight;
}

DEVICE void make_keys(const moe_routing_args &args, u32 *keys, token_slots &own) {
    u32 slots = args.tokens * args.top_k;
    if (args.logits) {
        choose_all(args, keys, own);
    } else {
        for (u32 slot = threadIdx.x; slot < slots; slot += MOE_ROW_THREADS)
            keys[slot] = key_of(expert_of(args, id_at(args, slot)), slot);
    }
    __syncthreads();
}

DEVICE void write_tables(const moe_gather_args &args, u32 *keys, token_slots &own) {
    __shared__ int counts[MOE_ROW_THREADS];
    const moe_routing_args &routing = args.routing;
    int expert = threadIdx.x;
    counts[expert] = 0;
    make_keys(routing, keys, own);
    for (u32 slot = threadIdx.x; slot < routing.tokens * routing.top_k; slot += MOE_ROW_THREADS) {
        if (keys[slot] < key_of(routing.experts, 0))
            atomicAdd(&counts[keys[slot] / MOE_FEW_SLOTS], 1);
    }
    __syncthreads();
    // Rows, and each table's tiles, in 16 bits each.
    int count = counts[expert];
    u64 before = block_prefix(count | tiles_for(args.tables[0], count) << 16 |
                              (u64)tiles_for(args.tables[1], count) << 32);
    UNROLL for (int i = 0; i < 2; i++) {
        write_tiles(args.tables[i], (u16)(before >> 16 * (i + 1)), {expert, (u16)before, count},
                    routing.experts);
    }
}

// Memory would otherwise stand idle until the first multiplication had read its tiles.
DEVICE void prefetch_weights(const moe_gather_args &args, u32 *keys, token_slots &own) {
    __shared__ bool used[MOE_ROW_THREADS];
    const moe_routing_args &routing = args.routing;
    const moe_prefetch &p = args.prefetch;
    used[threadIdx.x] = false;
    make_keys(routing, keys, own);
    for (u32 slot = threadIdx.x; slot < routing.tokens * routing.top_k; slot += MOE_ROW_THREADS) {
        if (keys[slot] < key_of(routing.experts, 0))
            used[keys[slot] / MOE_FEW_SLOTS] = true;
    }
    __syncthreads();
    // A warp's lanes would issue these one after another, so neighbouring experts go to other
    // warps.
    u32 expert = threadIdx.x % 32 * WARPS + threadIdx.x / 32,
        part = blockIdx.x - routing.tokens - 1;
    if (used[expert])
        prefetch_bytes(p.weights + expert * p.slice_bytes + part * p.share, p.share);
}

// A block writes its own token's positions and chosen weights, and its share of the offsets.
DEVICE void route(const moe_routing_args &args, u32 *keys, token_slots &own) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, slots = args.tokens * args.top_k;
    make_keys(args, keys, own);
    NO_UNROLL for (u32 j = warp; j < args.top_k; j += WARPS) {
        u32 slot = blockIdx.x * args.top_k + j, key = keys[slot];
        int below = keys_below(keys, slots, key);
        if (lane == 0)
            own.position[j] = args.positions[slot] = key < key_of(args.experts, 0) ? below : -1;
    }
    if (gridDim.x > args.tokens)
        return; // the tables take the offsets' place
    NO_UNROLL for (u32 expert = blockIdx.x * WARPS + warp; expert <= args.experts;
                   expert += gridDim.x * WARPS) {
        int below = keys_below(keys, slots, key_of(expert, 0));
        if (lane == 0)
            args.offsets[expert] = below;
    }
}

DEVICE piece times(piece p, float weight, int type) {
    UNROLL for (int i = 0; i < 4; i++) {
        float2 v = widen(p.words[i], type);
        p.words[i] = narrow(make_float2(weight * v.x, weight * v.y), type);
    }
    return p;
}

DEVICE u32 load_byte(const moe_byte_array &array, u32 token, u32 at) {
    return at < array.bytes ? array.from[token * array.from_stride + at] : 0;
}

// `byte` is this thread's first.
DEVICE void gather_bytes(const moe_byte_array &array, u32 token, const token_slots &own, int top_k,
                         u32 byte) {
    NO_UNROLL for (u32 at = threadIdx.x; at < array.bytes; at += blockDim.x) {
        u32 next = load_byte(array, token, at + blockDim.x);
        NO_UNROLL for (int j = 0; j < top_k; j++) {
            if (own.position[j] >= 0)
                array.to[own.position[j] * array.to_stride + at] = byte;
        }
        byte = next;
    }
}

extern "C" __global__ void __launch_bounds__(MOE_ROW_THREADS, 2)
    nibble_moe_gather(const __grid_constant__ moe_gather_args args) {
    __shared__ token_slots own;
    __shared__ u32 keys[MOE_FEW_SLOTS];
    const moe_routing_args &routing = args.routing;
    u32 token = blockIdx.x;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (ROUTES && token == routing.tokens) {
        write_tables(args, keys, own);
        return;
    }
    if (ROUTES && token > routing.tokens) {
        prefetch_weights(args, keys, own);
        return;
    }

    // The row is on its way while the positions are found.
    i64 at = 16 * threadIdx.x;
    piece row = load_piece(args.x, token, at);
    u32 bytes[MOE_BYTE_ARRAYS];
    UNROLL for (int i = 0; SCALED && i < MOE_BYTE_ARRAYS; i++) {
        bytes[i] = load_byte(args.by_bytes[i], token, threadIdx.x);
    }
    if (threadIdx.x < routing.top_k) {
        u32 slot = token * routing.top_k + threadIdx.x;
        if (!ROUTES)
            own.position[threadIdx.x] = routing.positions[slot];
        if (args.weighted && !routing.logits)
            own.weight[threadIdx.x] = routing.weights[slot];
    }
    if (ROUTES)
        route(routing, keys, own);
    __syncthreads();

    while (at < args.x.bytes) {
        i64 next_at = at + 16 * blockDim.x;
        piece next = load_piece(args.x, token, next_at);
        NO_UNROLL for (int j = 0; j < routing.top_k; j++) {
            if (own.position[j] >= 0)
                store_aligned(args.gathered + own.position[j] * args.gathered_stride + at,
                              args.weighted ? times(row, own.weight[j], args.x_type) : row);
        }
        row = next;
        at = next_at;
    }
    UNROLL for (int i = 0; SCALED && i < MOE_BYTE_ARRAYS; i++) {
        gather_bytes(args.by_bytes[i], token, own, routing.top_k, bytes[i]);
    }
}
