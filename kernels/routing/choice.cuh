// From logits to ids and weights.
#pragma once

#include "input/ptx.cuh"
#include "routing/args.h"

DEVICE float lanes_sum(float value) {
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Grows with the logit, and is the same for both zeros. 0 for NaN and -Inf, which are never chosen.
DEVICE u32 rank_of(float logit) {
    u32 bits = logit == 0 ? 0 : as_bits(logit);
    return !(logit > as_float(0xFF800000)) ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
}

// exp(logit - largest), where both may be +Inf.
DEVICE float share_of(float logit, float largest) {
    return rank_of(logit) == 0 ? 0.0f : logit == largest ? 1.0f : expf(logit - largest);
}

// A lane's best logit that ranks after the last one chosen. Ties go to the lower id.
struct candidate {
    u32 rank;
    int id;
};

DEVICE void consider(candidate &best, candidate next, candidate last) {
    if (next.rank > best.rank &&
        (next.rank < last.rank || (next.rank == last.rank && next.id > last.id)))
        best = next;
}

// Lane j has slot j's id, or -1 if it is empty. A lane holds its first logits, and reads any others
// from L1 in each round.
DEVICE int choose_ids(const choose_args &args, const u8 *row) {
    constexpr int HELD = 4;
    int lane = threadIdx.x % 32, own_id = -1;
    u32 ranks[HELD];
    UNROLL for (int i = 0; i < HELD; i++) {
        int id = lane + 32 * i;
        ranks[i] = rank_of(load_float(row, min(id, args.logit_count - 1), args.logits_type));
        ranks[i] = id < args.logit_count ? ranks[i] : 0;
    }
    candidate last = {~0u, -1};
    NO_UNROLL for (int slot = 0; slot < args.top_k; slot++) {
        candidate best = {0, -1};
        UNROLL for (int i = 0; i < HELD; i++) consider(best, {ranks[i], lane + 32 * i}, last);
        _Pragma("unroll 4") for (int id = lane + 32 * HELD; id < args.logit_count; id += 32) {
            consider(best, {rank_of(load_float(row, id, args.logits_type)), id}, last);
        }
        last.rank = warp_max(best.rank);
        last.id = ~warp_max(best.rank == last.rank ? ~best.id : 0);
        own_id = lane == slot ? last.id : own_id;
    }
    return own_id;
}

// The router weight of each lane's id.
DEVICE float weigh_choice(const choose_args &args, const u8 *row, int own_id) {
    float logit = own_id >= 0 ? load_float(row, own_id, args.logits_type) : as_float(0xFF800000);
    float largest = __shfl_sync(ALL_LANES, logit, 0);
    float share = share_of(logit, largest), part = share;
    if (args.softmax_before) {
        part = 0;
        NO_UNROLL for (int id = threadIdx.x % 32; id < args.logit_count; id += 32) {
            part = __fadd_rn(part, share_of(load_float(row, id, args.logits_type), largest));
        }
    }
    float total = lanes_sum(part); // at least 1, if anything was chosen
    return own_id >= 0 ? __fdividef(share, total) : 0.0f;
}

DEVICE const u8 *logits_of(const choose_args &args, u32 token) {
    return args.logits + token * args.logits_stride;
}

// A whole warp writes a token's ids and weights, if there is such a token.
DEVICE void write_choice(const choose_args &args, u32 token) {
    if (token >= args.tokens)
        return;
    int lane = threadIdx.x % 32, id = choose_ids(args, logits_of(args, token));
    float weight = weigh_choice(args, logits_of(args, token), id);
    if (lane < args.top_k) {
        args.chosen_ids[token * args.top_k + lane] = id;
        args.chosen_weights[token * args.top_k + lane] = weight;
    }
}
