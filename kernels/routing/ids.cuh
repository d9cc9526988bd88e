// From the caller's ids to local experts, for an indexed operation and for a whole layer alike.
#pragma once

#include "common/base.cuh"
#include "routing/args.h"

// Negative for an id beyond 32 bits.
template <typename Args> DEVICE int id_at(const Args &args, u32 slot) {
    if (!args.wide_ids)
        return ((const int *)args.ids)[slot];
    i64 id = ((const i64 *)args.ids)[slot];
    return id == (int)id ? id : -1;
}

// args.experts for an id that is not local, so that it sorts after all that are.
template <typename Args> DEVICE u32 expert_of(const Args &args, int id) {
    if (args.expert_map)
        id = (u32)id < (u32)args.expert_map_size ? args.expert_map[id] : -1;
    return min((u32)id, (u32)args.experts);
}

// Calls visit(slot, expert) for this thread's share of the slots, with several loads in flight.
template <typename Args, typename Visit>
DEVICE void for_each_slot(const Args &args, u32 slots, u32 threads, Visit visit) {
    constexpr int BATCH = 8;
    for (u32 first = threadIdx.x; first < slots; first += BATCH * threads) {
        int values[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            values[i] = id_at(args, min(first + i * threads, slots - 1));
        }
        UNROLL for (int i = 0; i < BATCH; i++) values[i] = expert_of(args, values[i]);
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * threads < slots)
                visit(first + i * threads, values[i]);
        }
    }
}
