// The gates and the combination that mix a thread's streams.
#pragma once

#include "common/activation.cuh"
#include "input/span.cuh"

constexpr bool COMBINES = MIXING == MIX_POST_COMBINED;
constexpr int GATES = MIXING == MIX_PRE ? STREAMS : MIXING == MIX_POST || COMBINES ? DESTS : 0;
constexpr int COMBINATIONS = COMBINES ? STREAMS * DESTS : 0;
static_assert(GATES <= 32 && COMBINATIONS <= 32, "a lane can hold each");

struct coefficients {
    float gate[at_least_1(GATES)];
    float combination[at_least_1(COMBINATIONS)]; // [source][dest]
};

// One gate's inputs, and one element of the combination.
struct requested_coefficient {
    float u, scale, bias, combination;
};

DEVICE float through(norm_affine affine, float value) {
    return fmaf(affine.scale, value, affine.bias);
}

DEVICE float gate_of(const norm_args &args, float u, float scale, float bias) {
    if (GATE == GATE_GIVEN)
        return u;
    float z = __fadd_rn(__fmul_rn(through(args.gate_in, u), scale), bias);
    return through(args.gate_out, GATE == GATE_SILU ? __fmul_rn(z, sigmoid(z)) : sigmoid(z));
}

// Lemire, Kaser and Kurz, "Faster remainder by direct computation".
DEVICE float repeated(const repeating_array &array, u32 index, float otherwise) {
    u32 at = __umul64hi(array.inverse * index, array.count);
    return array.values ? array.values[at] : otherwise;
}

// They are read one at a time, so they may have any strides.
DEVICE float coefficient_at(const norm_view &view, u32 token, u32 stream, u32 column) {
    return *(const float *)(address_in<FORMAT_F32>(view, {token, stream, 0}) +
                            column * view.column_stride);
}

// Past the last of either kind, `i` starts again.
DEVICE requested_coefficient request_coefficient(const norm_args &args, place at, u32 i) {
    requested_coefficient c = {};
    if (GATES) {
        u32 stream = at.stream + i % at_least_1(GATES);
        c.u = coefficient_at(args.gates, at.token, stream, 0);
        c.scale = repeated(args.gate_scales, at.token * STREAMS + stream, 1.0f);
        c.bias = repeated(args.gate_biases, at.token * STREAMS + stream, 0.0f);
    }
    if (COMBINES)
        c.combination =
            coefficient_at(args.combination, at.token, i / DESTS % STREAMS, at.stream + i % DESTS);
    return c;
}

DEVICE coefficients read_coefficients(const norm_args &args, place at) {
    coefficients c;
    UNROLL for (int i = 0; i < GATES; i++) {
        requested_coefficient one = request_coefficient(args, at, i);
        c.gate[i] = gate_of(args, one.u, one.scale, one.bias);
    }
    UNROLL for (int i = 0; i < COMBINATIONS; i++) {
        c.combination[i] = request_coefficient(args, at, i).combination;
    }
    return c;
}

// The same, for a warp whose lane i has requested the i-th.
DEVICE coefficients share_coefficients(const norm_args &args, const requested_coefficient &own) {
    coefficients c;
    float gate = gate_of(args, own.u, own.scale, own.bias);
    UNROLL for (int i = 0; i < GATES; i++) {
        c.gate[i] = GATES == 1 ? gate : __shfl_sync(ALL_LANES, gate, i);
    }
    UNROLL for (int i = 0; i < COMBINATIONS; i++) {
        c.combination[i] = __shfl_sync(ALL_LANES, own.combination, i);
    }
    return c;
}
