// The norm's first phase: reads R and x, writes V, and leaves V and its squares in the scratch.
//
// An item is PIECE columns of DESTS neighbouring streams. Lanes take neighbouring items, so every
// access to memory is coalesced.
#pragma once

#include "common/activation.cuh"
#include "input/span.cuh"

constexpr bool COMBINES = MIXING == MIX_POST_COMBINED;
constexpr int SOURCES = COMBINES || IS_PRE ? STREAMS : DESTS;
constexpr int GATES = MIXING == MIX_PRE ? STREAMS : MIXING == MIX_POST || COMBINES ? DESTS : 0;
constexpr u32 ITEMS = SPAN / (PIECE * DESTS);
constexpr u32 BATCHES = times_needed(ITEMS, THREADS *BATCH);
// All of the block's items have one token and one set of streams.
constexpr bool SHARES_COEFFICIENTS = DESTS * WIDTH % SPAN == 0;

struct coefficients {
    float gate[GATES ? GATES : 1];
    float combination[COMBINES ? STREAMS : 1][DESTS];
};

struct mixed_piece {
    stored<TYPE, PIECE> v;
    floats<PIECE> weighted;
    float squares;
};

DEVICE float through(norm_affine affine, float value) {
    return fmaf(affine.scale, value, affine.bias);
}

// Lemire, Kaser and Kurz, "Faster remainder by direct computation".
DEVICE float repeated(const repeating_array &array, u32 index, float otherwise) {
    u32 at = __umul64hi(array.inverse * index, array.count);
    return array.values ? array.values[at] : otherwise;
}

DEVICE float gate_of(const norm_args &args, float u, float scale, float bias) {
    if (GATE == GATE_GIVEN)
        return u;
    float z = __fadd_rn(__fmul_rn(through(args.gate_in, u), scale), bias);
    return through(args.gate_out, GATE == GATE_SILU ? __fmul_rn(z, sigmoid(z)) : sigmoid(z));
}

// Gates and combinations are read one at a time, so they may have any strides.
DEVICE float coefficient_at(const norm_view &view, u32 token, u32 stream, u32 column) {
    return *(const float *)(address_in<FORMAT_F32>(view, {token, stream, 0}) +
                            column * view.column_stride);
}

DEVICE coefficients read_coefficients(const norm_args &args, place at) {
    coefficients c;
    UNROLL for (int i = 0; i < GATES; i++) {
        u32 index = at.token * STREAMS + at.stream + i;
        c.gate[i] = gate_of(args, coefficient_at(args.gates, at.token, at.stream + i, 0),
                            repeated(args.gate_scales, index, 1.0f),
                            repeated(args.gate_biases, index, 0.0f));
    }
    UNROLL for (int i = 0; i < (COMBINES ? STREAMS * DESTS : 0); i++) {
        c.combination[i / DESTS][i % DESTS] =
            coefficient_at(args.combination, at.token, i / DESTS, at.stream + i % DESTS);
    }
    return c;
}

DEVICE void mix_item(const norm_args &args, place at, const coefficients &c,
                     floats<PIECE> (&v)[DESTS]) {
    floats<PIECE> x = {};
    if (MIXING != MIX_NONE && !IS_PRE)
        x = load_piece<X_TYPE>(args.x, {at.token, 0, at.column});
    UNROLL for (int s = 0; s < SOURCES; s++) {
        place source = {at.token, COMBINES ? s : at.stream + s, at.column};
        floats<PIECE> r = load_piece<TYPE>(args.residual, source);
        if (MIXING == MIX_PRE_ELEMENTWISE)
            x = load_piece<X_TYPE>(args.gates, source);
        UNROLL for (int i = 0; i < PIECE; i++) {
            if constexpr (COMBINES) {
                UNROLL for (int d = 0; d < DESTS; d++) {
                    float sum = s ? v[d].at[i] : __fmul_rn(c.gate[d], x.at[i]);
                    v[d].at[i] = fmaf(c.combination[s][d], r.at[i], sum);
                }
            } else if constexpr (IS_PRE) {
                float gate = GATES ? c.gate[s] : gate_of(args, x.at[i], 1.0f, 0.0f);
                v[0].at[i] = s ? fmaf(gate, r.at[i], v[0].at[i]) : __fmul_rn(gate, r.at[i]);
            } else {
                v[s].at[i] = MIXING == MIX_POST  ? fmaf(c.gate[s], x.at[i], r.at[i])
                             : MIXING == MIX_ADD ? r.at[i] + x.at[i]
                                                 : r.at[i];
            }
        }
    }
}

DEVICE mixed_piece weigh(const norm_args &args, u32 index, const floats<PIECE> &v) {
    constexpr int WEIGHT_BYTES = BYTES<WEIGHT_TYPE>;
    mixed_piece result = {narrow<TYPE>(v)};
    floats<PIECE> weights;
    if (WEIGHTS)
        weights = load_piece<WEIGHT_TYPE>(
            args.weight + position_in < WEIGHTS ? WEIGHTS : 1 > (index).offset * WEIGHT_BYTES,
            WEIGHT_BYTES);
    UNROLL for (int i = 0; i < PIECE; i++) {
        float value = widen_float(bits_at<TYPE, PIECE>(result.v, i), TYPE);
        result.squares = fmaf(value, value, result.squares);
        result.weighted.at[i] = WEIGHTS ? value * weights.at[i] : value;
    }
    return result;
}

// The order of the sum follows from the desc alone, so that every variant gives the same bits.
DEVICE void stage_piece(scratch &s, u32 index, const mixed_piece &piece, bool inside) {
    float squares = piece.squares;
    UNROLL for (int step = 1; step < SUM_LANES; step *= 2) {
        squares += __shfl_xor_sync(ALL_LANES, squares, step);
    }
    if (inside && threadIdx.x % SUM_LANES == 0)
        s.partials[index / (PIECE * SUM_LANES)] = squares;
    UNROLL for (int i = 0; i < PIECE; i += PIECE < 4 ? 1 : 4) {
        const float *from = piece.weighted.at + i;
        float *to = s.staged + staged_place(index + i);
        if constexpr (PIECE < 4) {
            if (inside)
                *to = *from;
        } else if (inside) {
            *(float4 *)to = make_float4(from[0], from[1], from[2], from[3]);
        }
    }
}

DEVICE bool is_item(u32 item) { return ITEMS % (THREADS * BATCH) == 0 || item < ITEMS; }

// Of an item's first value, in the span. A thread with no item reads the first again.
DEVICE u32 index_of(u32 item) {
    u32 column = (is_item(item) ? item : 0) * PIECE;
    return DESTS == 1 || SHARES_COEFFICIENTS ? column
                                             : column / WIDTH * (DESTS * WIDTH) + column % WIDTH;
}

// A batch has all of its loads before its first store, which might otherwise alias them.
DEVICE void mix_span(const norm_args &args, scratch &s) {
    const place start = place_of(0);
    auto place_of_item = [start](u32 index) -> place {
        if (SHARES_COEFFICIENTS)
            return {start.token, start.stream, start.column + index};
        return place_of(index);
    };
    coefficients shared;
    if (SHARES_COEFFICIENTS)
        shared = read_coefficients(args, start);
#pragma unroll(BATCHES <= 2 ? 2 : 1)
    for (u32 batch = 0; batch < BATCHES; batch++) {
        u32 first = batch * BATCH * THREADS + threadIdx.x;
        mixed_piece pieces[BATCH][DESTS];
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 index = index_of(first + i * THREADS);
            place at = place_of_item(index);
            floats<PIECE> v[DESTS];
            mix_item(args, at, SHARES_COEFFICIENTS ? shared : read_coefficients(args, at), v);
            UNROLL for (int d = 0; d < DESTS; d++) pieces[i][d] =
                weigh(args, index + d * WIDTH, v[d]);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            u32 index = index_of(first + i * THREADS);
            bool inside = is_item(first + i * THREADS);
            place at = place_of_item(index);
            UNROLL for (int d = 0; d < DESTS; d++, at.stream++) {
                if (inside && args.mixed.data)
                    store_piece<TYPE, PIECE>(args.mixed, at, pieces[i][d].v);
                stage_piece(s, index + d * WIDTH, pieces[i][d], inside);
            }
        }
    }
}
