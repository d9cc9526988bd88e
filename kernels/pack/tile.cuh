// The 16-row tile that a block packs or unpacks.
#pragma once

#include "common/packing.cuh"

constexpr int RANGE_ANY = 255, WIDEST_RANGE = 254;

template <int BYTES> DEVICE u32 load_field(const u8 *from) {
    return BYTES == 4 ? *(const u32 *)from : BYTES == 2 ? *(const u16 *)from : *from;
}

template <int BYTES> DEVICE void store_field(u8 *to, u32 value) {
    if (BYTES == 4)
        *(u32 *)to = value;
    else if (BYTES == 2)
        *(u16 *)to = value;
    else
        *to = value;
}

// The source row of the lane's first or second row, or -1 past the end.
DEVICE int lane_row(const pack_args &args, int row) {
    int packed = 16 * blockIdx.x + threadIdx.x % 32 / 4 * 2 + row;
    return packed < args.n ? source_row(packed, args.n, args.split_halves) : -1;
}

DEVICE float outer_scale(const pack_args &args, int source) {
    int slice = 0;
    UNROLL for (int i = 0; i < 7; i++) slice += source >= args.slice_end[i];
    return (args.row_scales ? args.row_scales[source] : 1.0f) *
           (args.tensor_scales ? args.tensor_scales[slice] : 1.0f);
}

DEVICE u8 *chunk_of(const pack_args &args, i64 index) {
    return args.slice + ((i64)blockIdx.x * args.chunks + index) * CHUNK_BYTES;
}

// Writes the lane's words of a unit, from code_of(step, row, i).
template <typename Codes> DEVICE void write_codes(u8 *chunk, int unit, int lane, Codes code_of) {
    u32 words[W_BITS] = {};
    UNROLL for (int e = 0; e < 32; e++) {
        int step = e / 8, row = e / 4 % 2, i = e % 4;
        u32 code = code_of(step, row, i);
        UNROLL for (int bit = 0; bit < W_BITS; bit++) {
            int position = bit_position(step, row, i, bit);
            words[position / 32] |= (code >> bit & 1) << position % 32;
        }
    }
    UNROLL for (int word = 0; word < W_BITS; word++) {
        store_field<4>(chunk + unit % CHUNK_UNITS * UNIT_BYTES + word_offset(lane, word),
                       words[word]);
    }
}

DEVICE u32 read_code(const u8 *chunk, int row, int column) {
    int in_step = column % 16;
    int t = BYTE_PLACEMENT ? in_step / 4 : in_step % 8 / 2;
    int i = BYTE_PLACEMENT ? in_step % 4 : in_step % 2 * 2 + in_step / 8;
    const u8 *unit = chunk + column % CHUNK_K / 64 * UNIT_BYTES;
    u32 code = 0;
    UNROLL for (int bit = 0; bit < W_BITS; bit++) {
        int position = bit_position(column % 64 / 16, row % 2, i, bit);
        u32 word = *(const u32 *)(unit + word_offset(row / 2 * 4 + t, position / 32));
        code |= (word >> position % 32 & 1) << bit;
    }
    return code;
}

// Findings lie in host memory, where atomics may not work, so each range has its own flag.
DEVICE void report_range(const pack_args &args, int range) {
    ((u8 *)(args.findings + PACK_RANGE_FLAGS))[range] = 1;
}
