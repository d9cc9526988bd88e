// The norm's first phase: reads R and x, writes V, and leaves V and its squares in the scratch.
//
// An item is PIECE columns of DESTS neighbouring streams. Lanes take neighbouring items, so every
// access to memory is coalesced. A thread takes one item in each of its turns.
#pragma once

#include "input/gates.cuh"

constexpr int SOURCES = COMBINES || IS_PRE ? STREAMS : DESTS;
constexpr int X_PIECES = MIXING == MIX_PRE_ELEMENTWISE ? STREAMS : MIXING != MIX_NONE && !IS_PRE;
constexpr int WEIGHT_PIECES = !WEIGHTS ? 0 : WIDTH % at_least_1(WEIGHTS) == 0 ? 1 : DESTS;
constexpr u32 ITEMS = SPAN / (PIECE * DESTS);
constexpr u32 TURNS = times_needed(ITEMS, THREADS);
// All of the block's items have one token and one set of streams.
constexpr bool SHARES_COEFFICIENTS = DESTS * WIDTH % SPAN == 0;

struct item {
    u32 index; // of its first value, in the span
    place at;
    bool inside; // a thread with no item reads the first again, and writes nothing
};

struct requested_item {
    stored<TYPE, PIECE> sources[SOURCES];
    stored<X_TYPE, PIECE> x[at_least_1(X_PIECES)]; // or the elementwise gates
    stored<WEIGHT_TYPE, PIECE> weights[at_least_1(WEIGHT_PIECES)];
};

struct mixed_item {
    stored<TYPE, PIECE> v[DESTS];
    floats<PIECE> weighted[DESTS];
    float squares[DESTS];
};

DEVICE item item_of(u32 turn) {
    u32 number = turn * THREADS + threadIdx.x;
    bool inside = (turn + 1) * THREADS <= ITEMS || number < ITEMS;
    u32 column = (inside ? number : 0) * PIECE;
    if (SHARES_COEFFICIENTS) {
        place start = place_of(0);
        return {column, {start.token, start.stream, start.column + column}, inside};
    }
    u32 index = DESTS == 1 ? column : column / WIDTH * (DESTS * WIDTH) + column % WIDTH;
    return {index, place_of(index), inside};
}

DEVICE requested_item request_item(const norm_args &args, const item &it) {
    constexpr int WEIGHT_BYTES = BYTES<WEIGHT_TYPE>;
    requested_item request;
    UNROLL for (int s = 0; s < SOURCES; s++) {
        place source = {it.at.token, COMBINES ? s : it.at.stream + s, it.at.column};
        request.sources[s] = load_piece<TYPE>(args.residual, source);
        if (MIXING == MIX_PRE_ELEMENTWISE)
            request.x[s] = load_piece<X_TYPE>(args.gates, source);
    }
    if (X_PIECES && !IS_PRE)
        request.x[0] = load_piece<X_TYPE>(args.x, {it.at.token, 0, it.at.column});
    UNROLL for (int d = 0; d < WEIGHT_PIECES; d++) {
        u32 offset = position_in<at_least_1(WEIGHTS)>(it.index + d * WIDTH).offset;
        request.weights[d] =
            load_piece<WEIGHT_TYPE>(args.weight + offset * WEIGHT_BYTES, WEIGHT_BYTES);
    }
    return request;
}

// Of column i and the item's stream d.
DEVICE float mixed_value(const norm_args &args, const requested_item &request,
                         const coefficients &c, int d, int i) {
    auto source = [&](int s) { return value_at<TYPE, PIECE>(request.sources[s], i); };
    auto x = [&](int s) { return value_at<X_TYPE, PIECE>(request.x[s], i); };
    float sum = 0.0f;
    if constexpr (COMBINES) {
        sum = __fmul_rn(c.gate[d], x(0));
        UNROLL for (int s = 0; s < SOURCES; s++) {
            sum = fmaf(c.combination[s * DESTS + d], source(s), sum);
        }
    } else if constexpr (IS_PRE) {
        UNROLL for (int s = 0; s < SOURCES; s++) {
            float gate = GATES ? c.gate[s] : gate_of(args, x(s), 1.0f, 0.0f);
            sum = s ? fmaf(gate, source(s), sum) : __fmul_rn(gate, source(s));
        }
    } else {
        sum = MIXING == MIX_POST  ? fmaf(c.gate[d], x(0), source(d))
              : MIXING == MIX_ADD ? source(d) + x(0)
                                  : source(d);
    }
    return sum;
}

DEVICE mixed_item mix_item(const norm_args &args, const requested_item &request,
                           const coefficients &c) {
    mixed_item m = {};
    UNROLL for (int d = 0; d < DESTS; d++) {
        floats<PIECE> v;
        UNROLL for (int i = 0; i < PIECE; i++) v.at[i] = mixed_value(args, request, c, d, i);
        m.v[d] = MIXING == MIX_NONE ? request.sources[d] : narrow<TYPE>(v);
        const auto &weights = request.weights[WEIGHT_PIECES > 1 ? d : 0];
        UNROLL for (int i = 0; i < PIECE; i++) {
            float value = value_at<TYPE, PIECE>(m.v[d], i);
            m.squares[d] = fmaf(value, value, m.squares[d]);
            m.weighted[d].at[i] =
                WEIGHTS ? value * value_at<WEIGHT_TYPE, PIECE>(weights, i) : value;
        }
    }
    return m;
}

DEVICE void stage_item(scratch &s, const item &it, const mixed_item &m) {
    UNROLL for (int d = 0; d < DESTS; d++) {
        UNROLL for (int i = 0; i < PIECE; i += PIECE < 4 ? 1 : 4) {
            const float *from = m.weighted[d].at + i;
            float *to = s.staged + staged_place(it.index + d * WIDTH + i);
            if constexpr (PIECE < 4)
                *to = *from;
            else
                *(float4 *)to = make_float4(from[0], from[1], from[2], from[3]);
        }
    }
}

// The order of the sum of squares follows from the desc alone, so every variant gives the same
// bits.
DEVICE void stage_squares(scratch &s, const item &it, mixed_item &m) {
    UNROLL for (int step = 1; step < SUM_LANES; step *= 2) {
        UNROLL for (int d = 0; d < DESTS; d++) {
            m.squares[d] += __shfl_xor_sync(ALL_LANES, m.squares[d], step);
        }
    }
    UNROLL for (int d = 0; d < DESTS; d++) {
        if (it.inside && threadIdx.x % SUM_LANES == 0)
            s.partials[(it.index + d * WIDTH) / (PIECE * SUM_LANES)] = m.squares[d];
    }
}

// A thread has AHEAD items on their way from before it waits for the coefficients, and requests
// another as soon as one has left its registers.
DEVICE void mix_span(const norm_args &args, scratch &s) {
    constexpr int RING = at_least_1(AHEAD);
    requested_item ring[RING];
    requested_coefficient own;
    if (SHARES_COEFFICIENTS)
        own = request_coefficient(args, place_of(0), threadIdx.x % 32);
    UNROLL for (int i = 0; i < AHEAD; i++) ring[i] = request_item(args, item_of(i));
    __syncwarp(); // or ptxas would leave some of those loads until others have arrived
    coefficients c;
    if (SHARES_COEFFICIENTS)
        c = share_coefficients(args, own);
#pragma unroll(AHEAD &&TURNS <= 2 * RING ? 2 : 1)
    for (u32 first = 0; first < TURNS; first += RING) {
        UNROLL for (int i = 0; i < RING; i++) {
            if (TURNS % RING && first + i >= TURNS)
                break;
            const item it = item_of(first + i);
            if (!AHEAD)
                ring[i] = request_item(args, it);
            if (!SHARES_COEFFICIENTS)
                c = read_coefficients(args, it.at);
            mixed_item m = mix_item(args, ring[i], c);
            if (it.inside)
                stage_item(s, it, m);
            if (AHEAD && first + i + AHEAD < TURNS)
                ring[i] = request_item(args, item_of(first + i + AHEAD));
            if (it.inside && args.mixed.data) {
                UNROLL for (int d = 0; d < DESTS; d++) {
                    place at = {it.at.token, it.at.stream + d, it.at.column};
                    store_piece<TYPE, PIECE>(args.mixed, at, m.v[d]);
                }
            }
            stage_squares(s, it, m);
        }
    }
}
