// Writing the prepared form (plan/prepared.h).
#pragma once

#include "input/operands.cuh"

constexpr int OPERAND_CHUNK_BYTES = 4 * OPERAND_WORDS;

// Under a column order, a tile's operands wait here in their original order.
extern __shared__ uint4 staged_tile[];

template <int N> DEVICE words<N> in_quad_order(const words<N> &w) {
    words<N> result;
    UNROLL for (int t = 0; t < N / 2; t++) {
        result.at[t] = __byte_perm(w.at[2 * t], w.at[2 * t + 1], 0x5410);
        result.at[N / 2 + t] = __byte_perm(w.at[2 * t], w.at[2 * t + 1], 0x7632);
    }
    return result;
}

DEVICE u32 quad_position(u32 column) {
    return (column & ~15u) | (column & 1) << 3 | (column >> 1 & 7);
}

// Two lanes trade halves, so that each store instruction fills whole 32-byte sectors.
template <int N> DEVICE void store_in_pairs(u8 *to, const words<N> &w, bool inside) {
    bool odd = threadIdx.x & 1;
    words<N / 2> first, second;
    UNROLL for (int i = 0; i < N / 2; i++) {
        u32 traded = __shfl_xor_sync(ALL_LANES, odd ? w.at[i] : w.at[N / 2 + i], 1);
        first.at[i] = odd ? traded : w.at[i];
        second.at[i] = odd ? w.at[N / 2 + i] : traded;
    }
    if (inside) {
        to -= odd ? 2 * N : 0;
        store_words(to, first);
        store_words(to + 4 * N, second);
    }
}

// `to` is where the chunk would lie in plain order.
DEVICE void store_in_block_order(u8 *to, const u32 *w, u32 chunk_of_four) {
    to -= chunk_of_four / 2 * 24;
    *(uint2 *)to = make_uint2(w[0], w[2]);
    *(uint2 *)(to + 32) = make_uint2(w[1], w[3]);
}

// `slot` is the chunk's place in its tile. Every lane of the warp must call it.
DEVICE void write_prepared(const input_args &args, u32 row, u32 chunk, u32 slot,
                           const coded_chunk &coded, const normalisation &norm) {
    words<OPERAND_WORDS> w = to_operands(coded, norm);
    if (COLUMN_ORDER) {
        store_words((u8 *)staged_tile + slot * OPERAND_CHUNK_BYTES, w);
        return;
    }
    if (chunk >= args.cols / CHUNK_COLS)
        keep_columns(w, columns_in(args, chunk));
    u8 *to = args.to + row * args.to_stride + (i64)chunk * OPERAND_CHUNK_BYTES;
    if (OPERAND_SIZE == 2)
        store_in_pairs(to, QUAD_ORDER ? in_quad_order(w) : w, chunk < args.row_chunks);
    else if (BLOCK_ORDER && chunk < args.row_chunks)
        store_in_block_order(to, w.at, chunk % 4);
    else if (chunk < args.row_chunks)
        store_words(to, w);

    if (KEEPS_GROUP_SCALES && chunk % SCALE_LANES == 0 && chunk * CHUNK_COLS < args.cols) {
        u32 groups = (args.cols + FLOAT_SCALE_GROUP - 1) / FLOAT_SCALE_GROUP;
        args.group_scales[(i64)row * groups + chunk / SCALE_LANES] = as_float(coded.scale);
    }
}

// Fills every position of the row whose column lies in the staged tile. The row's first tile also
// fills the padding.
template <typename T>
DEVICE void gather_tile(const input_args &args, u32 row, u32 first_column, u32 columns) {
    constexpr int INDICES = 8; // in flight
    T *to = (T *)(args.to + row * args.to_stride);
    __syncthreads();
    NO_UNROLL for (u32 start = threadIdx.x; start < args.cols; start += INDICES * blockDim.x) {
        u32 offsets[INDICES];
        UNROLL for (int i = 0; i < INDICES; i++) {
            u32 j = start + i * blockDim.x;
            offsets[i] = (j < args.cols ? args.column_order[j] : ~0u) - first_column;
        }
        UNROLL for (int i = 0; i < INDICES; i++) {
            u32 j = start + i * blockDim.x;
            if (offsets[i] < columns)
                to[QUAD_ORDER ? quad_position(j) : j] = ((const T *)staged_tile)[offsets[i]];
        }
    }
    if (first_column == 0) {
        NO_UNROLL for (u32 j = args.cols + threadIdx.x; j < args.row_chunks * CHUNK_COLS;
                       j += blockDim.x) {
            to[QUAD_ORDER ? quad_position(j) : j] = 0;
        }
    }
    __syncthreads();
}

DEVICE void write_in_column_order(const input_args &args, u32 row, u32 first_chunk, u32 chunks) {
    if (OPERAND_SIZE == 4)
        gather_tile<u32>(args, row, first_chunk * CHUNK_COLS, chunks * CHUNK_COLS);
    else if (OPERAND_SIZE == 2)
        gather_tile<u16>(args, row, first_chunk * CHUNK_COLS, chunks * CHUNK_COLS);
    else
        gather_tile<u8>(args, row, first_chunk * CHUNK_COLS, chunks * CHUNK_COLS);
}
