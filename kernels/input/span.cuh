// The norm kernel's configuration, and the run of V that a block works on. Beside the input
// kernel's macros, the host defines:
//
//   MIXING, GATE     MIX_* and GATE_*             TYPE, X_TYPE, WEIGHT_TYPE    FORMAT_*
//   STREAMS, WIDTH   of R                         GROUP, WEIGHTS, COLS         the desc's counts
//   SPAN             a block's values of V        SCALED       the result goes through an affine
//   PIECE            values in one access         ALIGNED      else they move one at a time
//   SUM_LANES        lanes that share a partial sum of squares
//   DESTS            streams of V that a thread mixes from one read of its columns
//   AHEAD            such reads in flight         THREADS, BLOCKS_PER_SM
//   SEGMENT          columns of one image row in a run of chunks; 0 to write no image
//   SCRATCH_WORDS    the size of `scratch`        IN_SHARED    else it lies in the workspace
#pragma once

#include "input/chunk.cuh"
#include "input/norm_args.h"

constexpr bool IS_PRE = MIXING == MIX_PRE || MIXING == MIX_PRE_ELEMENTWISE;
constexpr u32 TOKEN_VALUES = (IS_PRE ? 1 : STREAMS) * WIDTH;
constexpr u32 GROUPS = SPAN / GROUP;
constexpr u32 GROUP_PARTIALS = GROUP / (PIECE * SUM_LANES);
constexpr u32 SEGMENTS = SEGMENT ? SPAN / SEGMENT : 0;

DEVICE constexpr u32 common_divisor(u32 a, u32 b) { return b ? common_divisor(b, a % b) : a; }
DEVICE constexpr u32 at_least_1(u32 count) { return count ? count : 1; }
DEVICE constexpr u32 times_needed(u32 total, u32 each) { return (total + each - 1) / each; }
DEVICE constexpr u32 rounded_up(u32 value, u32 unit) { return times_needed(value, unit) * unit; }

template <int TYPE_> constexpr int BYTES = TYPE_ == FORMAT_F32 ? 4 : 2;

struct __align__(16) scratch {
    float staged[rounded_up(SPAN, 32)]; // V times its weights; see staged_place
    float partials[GROUPS * GROUP_PARTIALS];
    float factors[GROUPS];
    u32 surveys[2 * SEGMENTS + 1]; // of each row: `largest`, and `least` inverted
};
static_assert(sizeof(scratch) == 4 * SCRATCH_WORDS, "the host sizes it alike");

// Permutes each 128 bytes, so that lanes whose accesses are 16, 32 or 64 bytes apart meet no bank
// conflict.
DEVICE u32 staged_place(u32 index) { return index ^ (index >> 3 & 12); }

// Where value `index` of the block's span lies in a repetition of PERIOD values along the bank.
struct position {
    u32 turn, offset;
};

template <u32 PERIOD> DEVICE position position_in(u32 index) {
    if constexpr (PERIOD % SPAN == 0)
        return {blockIdx.x / (PERIOD / SPAN), blockIdx.x % (PERIOD / SPAN) * SPAN + index};
    if constexpr (SPAN % PERIOD == 0)
        return {blockIdx.x * (SPAN / PERIOD) + index / PERIOD, index % PERIOD};
    u64 start = (u64)blockIdx.x * SPAN;
    u32 offset = (u32)(start % PERIOD) + index;
    return {(u32)(start / PERIOD) + offset / PERIOD, offset % PERIOD};
}

struct place {
    u32 token, stream, column;
};

DEVICE place place_of(u32 index) {
    position row = position_in<WIDTH>(index);
    return {row.turn / (TOKEN_VALUES / WIDTH), row.turn % (TOKEN_VALUES / WIDTH), row.offset};
}

template <int TYPE_> DEVICE i64 column_stride(const norm_view &view) {
    return ALIGNED ? BYTES<TYPE_> : view.column_stride;
}

template <int TYPE_> DEVICE u8 *address_in(const norm_view &view, place at) {
    return view.data + blockIdx.z * view.sample_stride + blockIdx.y * view.bank_stride +
           at.token * view.token_stride + at.stream * view.stream_stride +
           at.column * column_stride<TYPE_>(view);
}

template <int N> struct floats { float at[N]; };

// N values as they are stored.
template <int TYPE_, int N> using stored = words<times_needed(N *BYTES<TYPE_>, 4)>;

template <int TYPE_> DEVICE stored<TYPE_, PIECE> load_piece(const u8 *from, i64 stride) {
    if constexpr (ALIGNED && PIECE * BYTES<TYPE_> >= 8)
        return load_words<PIECE * BYTES<TYPE_> / 4>(from);
    stored<TYPE_, PIECE> w = {};
    UNROLL for (int i = 0; i < PIECE; i++, from += stride) {
        if (TYPE_ == FORMAT_F32)
            w.at[i] = *(const u32 *)from;
        else
            w.at[i / 2] |= (u32)(*(const u16 *)from) << (i % 2 * 16);
    }
    return w;
}

template <int TYPE_> DEVICE stored<TYPE_, PIECE> load_piece(const norm_view &view, place at) {
    return load_piece<TYPE_>(address_in<TYPE_>(view, at), column_stride<TYPE_>(view));
}

template <int TYPE_, int N> DEVICE stored<TYPE_, N> narrow(const floats<N> &v) {
    stored<TYPE_, N> w;
    UNROLL for (int i = 0; i < N; i += 4 / BYTES<TYPE_>) {
        float next = v.at[i + 1 < N ? i + 1 : i];
        w.at[i * BYTES<TYPE_> / 4] = TYPE_ == FORMAT_F32    ? as_bits(v.at[i])
                                     : TYPE_ == FORMAT_BF16 ? pack_bf16(v.at[i], next)
                                                            : pack_f16(v.at[i], next);
    }
    return w;
}

template <int TYPE_, int N> DEVICE float value_at(const stored<TYPE_, N> &w, int i) {
    if (TYPE_ == FORMAT_F32)
        return as_float(w.at[i]);
    float low, high;
    widen_pair(w.at[i / 2], TYPE_ == FORMAT_BF16, low, high);
    return i % 2 ? high : low;
}

template <int TYPE_, int N>
DEVICE void store_piece(const norm_view &view, place at, const stored<TYPE_, N> &w) {
    u8 *to = address_in<TYPE_>(view, at);
    if constexpr (ALIGNED && N * BYTES<TYPE_> >= 8) {
        store_words(to, w);
    } else {
        UNROLL for (int i = 0; i < N; i++, to += column_stride<TYPE_>(view)) {
            if (TYPE_ == FORMAT_F32)
                *(u32 *)to = w.at[i];
            else
                *(u16 *)to = w.at[i / 2] >> (i % 2 * 16);
        }
    }
}
