// From rows of activations to operands in shared memory. Floats are quantised on the way, to the
// same bits as the input kernel gives, which spares its launch.
#pragma once

#define FROM_FLOAT 1
#define TO_PREPARED 1
#define COLUMN_ORDER 0
#define BLOCK_ORDER 0
#define INTERLEAVED 0
#define PRECISE 0
#define ROTATION 0
#define MMQ 0

#include "gemv/work.cuh"
#include "input/prepared.cuh"
#include "input/quantize.cuh"

static_assert(!NORMALISES, "no row is surveyed for its block scales");

DEVICE bool quantises(const gemv_args &args) {
    return SUMS_SLOTS || (!IS_16_BIT && args.floats.from);
}

// Sixteen columns of the row of one of the block's slots, on their way.
struct row_piece {
    u32 live_index, chunk;
    const u8 *row;
    words<8> early;
    float scale; // of their group, if they are FP8 already
};

template <int N> DEVICE words<8> with_zeros(const words<N> &first) {
    words<8> w = {};
    UNROLL for (int i = 0; i < N; i++) w.at[i] = first.at[i];
    return w;
}

DEVICE u32 row_pieces(const gemm_args &gemm) { return BLOCK_K / CHUNK_COLS * run_steps(gemm); }

// Whole warps call it. Pieces past the block's last repeat that slot's row, and are not stored.
DEVICE row_piece request_piece(const gemv_args &args, const block_work &work, u32 index) {
    row_piece p = {SUMS_SLOTS ? quotient(index, row_pieces(args.gemm)) : 0};
    p.chunk = index - p.live_index * row_pieces(args.gemm);
    u32 row = of_slot(work.x_row, min(p.live_index, work.live - 1));
    const input_args &floats = args.floats;
    p.row = quantises(args) ? floats.from + row * floats.from_stride
                            : args.gemm.x + row * args.gemm.x_stride;
    bool is_inside = p.chunk < (u32)args.gemm.x_cols / CHUNK_COLS;
    if (quantises(args) ? floats.float_type != FORMAT_F32 && is_vector_source(floats, p.chunk)
                        : is_inside && !WIDENS_FP8) {
        p.early = load_words<8>(p.row + 32 * p.chunk);
    } else if (WIDENS_FP8 && !quantises(args) && is_inside) {
        p.early = with_zeros(load_words<4>(p.row + 16 * p.chunk));
        if (STEP_SCALES)
            p.scale = args.gemm.x_group_scales[row * args.gemm.x_group_stride + p.chunk / 8];
    }
    return p;
}

// `first` is this thread's piece of the first THREADS.
template <typename Visit>
DEVICE void for_each_piece(const gemv_args &args, const block_work &work, row_piece first,
                           Visit visit) {
    u32 count = work.live * row_pieces(args.gemm);
    NO_UNROLL for (u32 index = threadIdx.x; index / 32 * 32 < count; index += THREADS) {
        visit(index < THREADS ? first : request_piece(args, work, index), index, index < count);
    }
}

DEVICE float_chunk floats_of(const gemv_args &args, const row_piece &p) {
    return chunk_of(read_span(args.floats, p.row, p.chunk, 0, p.early));
}

DEVICE float outer_scale(const gemv_args &args, u32 live_index) {
    if (!NEEDS_OUTER_SCALE)
        return 1.0f;
    return args.floats.survey ? scale_for(header().amax[live_index]) : *args.floats.tensor_scale;
}

DEVICE void survey_rows(const gemv_args &args, const block_work &work, const row_piece &first) {
    if (threadIdx.x < GEMV_GROUP_SLOTS)
        header().amax[threadIdx.x] = 0;
    __syncthreads();
    for_each_piece(args, work, first, [&](const row_piece &p, u32, bool inside) {
        if (inside)
            atomicMax(&header().amax[p.live_index], row_amax_part(floats_of(args, p)));
    });
    __syncthreads();
}

// A lane's four FP8 columns of a step are neighbours, and its operand registers eight columns
// apart.
DEVICE words<8> widen_codes(const u32 *codes) {
    words<8> w;
    UNROLL for (int i = 0; i < 8; i++) w.at[i] = e4m3_to_f16_pair(codes[i % 4] >> i / 4 * 16);
    return w;
}

// The whole block calls it, and may then read the rows.
DEVICE void stage_rows(const gemv_args &args, const block_work &work, const row_piece &first) {
    if (NEEDS_OUTER_SCALE && quantises(args) && args.floats.survey)
        survey_rows(args, work, first);
    for_each_piece(args, work, first, [&](row_piece p, u32 index, bool inside) {
        if (quantises(args)) {
            float outer = outer_scale(args, min(p.live_index, work.live - 1));
            coded_chunk coded = quantize(args.floats, floats_of(args, p), outer);
            words<OPERAND_WORDS> w = to_operands(coded, {});
            p.early = with_zeros(QUAD_ORDER ? in_quad_order(w) : w);
            p.scale = as_float(coded.scale);
        }
        u8 *step = staged_rows(args.gemm) + index / 8 * OPERAND_STEP_BYTES;
        if (inside)
            store_words(step + index % 8 * 32, WIDENS_FP8 ? widen_codes(p.early.at) : p.early);
        if (STEP_SCALES && inside && index % 8 == 0)
            *(float *)(step + 2 * BLOCK_K) = p.scale;
    });
    __syncthreads();
}

// What a row's operands are to be multiplied by. Whole warps call it, after stage_rows.
DEVICE float scale_of_row(const gemv_args &args, const block_work &work, u32 live_index) {
    const gemm_args &gemm = args.gemm;
    if (quantises(args))
        return outer_scale(args, live_index);
    u32 row = of_slot(work.x_row, live_index);
    return (gemm.x_row_scales ? gemm.x_row_scales[row] : 1.0f) *
           (gemm.x_tensor_scale ? *gemm.x_tensor_scale : 1.0f);
}
