// The float source: loading, activation and rotation.
#pragma once

#include "common/activation.cuh"
#include "input/chunk.cuh"

// A span is 16 adjacent input columns. A gated chunk is made from two.
constexpr int SPANS = IS_GATED ? 2 : 1;

// 16-bit spans are requested early and unpacked late, so that all of a thread's are in flight.
struct requested_floats {
    words<8> span[SPANS];
};

struct float_chunk {
    values v;
    float amax; // NaN if any value is
};

DEVICE i64 span_column(const input_args &args, u32 chunk, int span) {
    if (INTERLEAVED)
        return (2ll * chunk + span) * CHUNK_COLS;
    return (i64)chunk * CHUNK_COLS + span * args.cols;
}

DEVICE bool is_vector_source(const input_args &args, u32 chunk) {
    return args.from_aligned && chunk < args.cols / CHUNK_COLS;
}

DEVICE requested_floats request_floats(const input_args &args, const u8 *row, u32 chunk) {
    requested_floats request = {};
    if (args.float_type != FORMAT_F32 && is_vector_source(args, chunk)) {
        UNROLL for (int span = 0; span < SPANS; span++) {
            request.span[span] = load_words<8>(row + 2 * span_column(args, chunk, span));
        }
    }
    return request;
}

// Columns past the end of the row read as zero, which every activation maps to zero.
DEVICE values read_span(const input_args &args, const u8 *row, u32 chunk, int span,
                        const words<8> &early) {
    values v;
    i64 column = span_column(args, chunk, span);
    if (!is_vector_source(args, chunk)) {
        int count = columns_in(args, chunk);
        if (INTERLEAVED)
            count = min(2 * count - span * CHUNK_COLS, (int)CHUNK_COLS);
        v = {};
        NO_UNROLL while (count-- > 0) {
            UNROLL for (int i = CHUNK_COLS - 1; i > 0; i--) v.at[i] = v.at[i - 1];
            v.at[0] = load_float(row, column + count, args.float_type);
        }
    } else if (args.float_type == FORMAT_BF16) {
        UNROLL for (int i = 0; i < 8; i++) {
            widen_pair(early.at[i], true, v.at[2 * i], v.at[2 * i + 1]);
        }
    } else if (args.float_type == FORMAT_F16) {
        UNROLL for (int i = 0; i < 8; i++) {
            widen_pair(early.at[i], false, v.at[2 * i], v.at[2 * i + 1]);
        }
    } else {
        words<16> w = load_words<16>(row + 4 * column);
        UNROLL for (int i = 0; i < CHUNK_COLS; i++) v.at[i] = as_float(w.at[i]);
    }
    return v;
}

DEVICE float activate_precisely(const input_args &args, float x, float up) {
    return activate<true>(args.activation, x, up, [type = args.float_type](float value) {
        float bf16 = bf16_to_float(pack_bf16(value, 0.0f));
        float f16 = f16_to_float(pack_f16(value, 0.0f));
        return type == FORMAT_BF16 ? bf16 : type == FORMAT_F16 ? f16 : value;
    });
}

// The butterflies of a Hadamard transform, nearest columns first, each rounded as on the CPU. Every
// lane of the warp must call it.
DEVICE values rotated(values v) {
    UNROLL for (int step = 1; step < CHUNK_COLS; step *= 2) {
        UNROLL for (int i = 0; i < CHUNK_COLS; i++) {
            float a = v.at[i], b = v.at[i | step];
            if (!(i & step))
                v.at[i] = __fadd_rn(a, b), v.at[i | step] = __fsub_rn(a, b);
        }
    }
    UNROLL for (int step = 1; step < ROTATION / CHUNK_COLS; step *= 2) {
        float sign = threadIdx.x & step ? -1.0f : 1.0f;
        UNROLL for (int i = 0; i < CHUNK_COLS; i++) {
            v.at[i] = fmaf(v.at[i], sign, __shfl_xor_sync(ALL_LANES, v.at[i], step));
        }
    }
    constexpr float FACTOR = (ROTATION < 64 ? 0.25f : 0.125f) *
                             (ROTATION == 32 || ROTATION == 128 ? 0.70710678118654752f : 1.0f);
    UNROLL for (int i = 0; i < CHUNK_COLS; i++) v.at[i] = __fmul_rn(v.at[i], FACTOR);
    return v;
}

// What the quantiser is to see of these values.
DEVICE float_chunk chunk_of(const values &v) {
    float_chunk result = {ROTATION ? rotated(v) : v, 0.0f};
    UNROLL for (int i = 0; i < CHUNK_COLS; i++) {
        result.amax = max_magnitude(result.amax, result.v.at[i]);
    }
    return result;
}

DEVICE float_chunk read_floats(const input_args &args, const u8 *row, u32 chunk,
                               const requested_floats &request) {
    values spans[SPANS];
    UNROLL for (int span = 0; span < SPANS; span++) {
        spans[span] = read_span(args, row, chunk, span, request.span[span]);
    }
    float_chunk result;
    result.amax = 0.0f;
    UNROLL for (int i = 0; i < CHUNK_COLS; i++) {
        float x = INTERLEAVED ? spans[i / 8].at[i % 8 * 2] : spans[0].at[i];
        float up = INTERLEAVED ? spans[i / 8].at[i % 8 * 2 + 1] : spans[SPANS - 1].at[i];
        x = PRECISE ? activate_precisely(args, x, up) : activate(args.activation, x, up);
        result.v.at[i] = x;
        result.amax = max_magnitude(result.amax, x);
    }
    return ROTATION ? chunk_of(result.v) : result;
}
