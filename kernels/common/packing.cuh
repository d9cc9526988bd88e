// The packed layout of weights.
//
// A slice is [16-row tile][chunk of CHUNK_K columns], and a chunk is [units][scales][zero points].
// A unit is 16 rows by 64 columns in the order of a tensor core's A operand: lane 4g + t holds rows
// 2g and 2g + 1, as elements (step 0..3, row 0..1, i 0..3) in W_BITS words. Scales and zero points
// are [g][group][row]; tiles inside one block of rows keep a single g (W_SHARED_SCALES).
//
// PLACEMENT is the operand type of the pair's main route. It fixes the columns that a lane holds
// and where each bit lies, so that this route decodes in the fewest instructions.
#pragma once

#include "common/args.h"
#include "common/base.cuh"

#define W_IS_MX (W_FORMAT == FORMAT_MXFP4 || W_FORMAT == FORMAT_MXFP8)
#define W_IS_E2M1 (W_FORMAT == FORMAT_MXFP4 || W_FORMAT == FORMAT_NVFP4)
#define W_IS_E4M3 (W_FORMAT == FORMAT_MXFP8 || W_FORMAT == FORMAT_FP8)
#define W_IS_INT (W_FORMAT >= FORMAT_INT2 && W_FORMAT <= FORMAT_INT8)
#define W_FLOAT_SCALES (W_SCALE_TYPE != 0)
#define BYTE_PLACEMENT (OPERAND_BYTES(PLACEMENT) == 1)
#define FP4_PLACEMENT (PLACEMENT == OPERAND_FP4 && W_IS_E2M1)

constexpr int UNIT_BYTES = 128 * W_BITS;
constexpr int CHUNK_UNITS = CHUNK_K / 64;
constexpr int GROUPS = W_GROUP == 16 ? 4 : W_GROUP == 32 ? 2 : 1; // in a unit, and in a chunk
constexpr int SCALE_BYTES = !W_GROUP ? 0 : !W_FLOAT_SCALES ? 1 : W_SCALE_TYPE == FORMAT_F32 ? 4 : 2;
constexpr int ZERO_BYTES = !W_ZEROS ? 0 : W_BITS == 8 ? 2 : 1;
constexpr int LANE_SCALE_BYTES = 2 * GROUPS * SCALE_BYTES;
constexpr int LANE_ZERO_BYTES = 2 * GROUPS * ZERO_BYTES;
constexpr int SCALES_OFFSET = CHUNK_UNITS * UNIT_BYTES;
constexpr int ZEROS_OFFSET = SCALES_OFFSET + (W_SHARED_SCALES ? 1 : 8) * LANE_SCALE_BYTES;
constexpr int DEFAULT_ZERO = W_IS_INT && W_BITS < 8 ? 1 << (W_BITS - 1) : 0;
static_assert(ZEROS_OFFSET + 8 * LANE_ZERO_BYTES <= CHUNK_BYTES, "the host's chunk is too small");

// An MX scale is stored as (e - base + 254) mod 256, where `base` belongs to the row. Decoding to
// 16 bits then gives element * 2^(e - base + MX_GAIN), so the row's shift is base - 127 - MX_GAIN.
constexpr int MX_GAIN = W_FORMAT == FORMAT_MXFP4 ? 1 : 7;

// An NVFP4 scale is stored times 2^7 as unsigned E5M3, which has no subnormals to handle.
constexpr int NVFP4_SHIFT = 7;

DEVICE int column_in_unit(int t, int step, int i) {
    return 16 * step + (BYTE_PLACEMENT ? 4 * t + i : 2 * t + (i >> 1) + 8 * (i & 1));
}

// Words lie in planes, so that a warp's vector loads have no bank conflicts. An FP4 tensor core's
// lane takes eight neighbouring columns, so there the words that it needs lie together instead.
DEVICE int word_offset(int lane, int word) {
    if (FP4_PLACEMENT)
        return lane / 4 * 64 + word % 2 * 32 + lane % 4 / 2 * 16 + word / 2 * 8 + lane % 2 * 4;
    if (W_BITS >= 4)
        return word / 4 * 512 + lane * 16 + word % 4 * 4;
    return word < 2 ? lane * 8 + word * 4 : 256 + lane * 4;
}

DEVICE int scale_offset(int g) {
    return SCALES_OFFSET + (W_SHARED_SCALES ? 0 : g) * LANE_SCALE_BYTES;
}
DEVICE int zero_offset(int g) { return ZEROS_OFFSET + g * LANE_ZERO_BYTES; }

DEVICE int e2m1_bit_position(int row, int i, int bit) {
    int pair = row + 2 * (i & 1), half = 16 * (i >> 1);
    if (BYTE_PLACEMENT)
        return bit == 3 && !FP4_PLACEMENT ? 8 * i + 7 - 4 * row : 16 * row + 4 * i + bit;
    if (PLACEMENT == OPERAND_F16)
        return 8 * i + (bit == 3 ? 7 - 7 * row : 1 + 3 * row + bit);
    if (pair == 3)
        return half + (bit < 2 ? 3 + bit : bit - 2);
    return (half + 3 * pair + (bit == 3 ? 15 : 6 + bit)) % 32;
}

// Where one bit of an element lies in the lane's words. A 16-bit operand register holds elements
// i and i + 2 of one row, and an 8-bit one holds all four.
DEVICE int bit_position(int step, int row, int i, int bit) {
    int pair = 4 * step + row + 2 * (i & 1), half = 16 * (i >> 1);
    if (W_IS_E2M1)
        return 32 * step + e2m1_bit_position(row, i, bit);
    if (W_BITS == 16)
        return 32 * pair + half + bit;
    if (W_BITS == 8)
        return 32 * (2 * step + row) + 8 * i + bit;
    if (W_BITS == 4)
        return 32 * step + half + 4 * (pair % 4) + bit;
    return bit == 2 ? 64 + half + pair : 32 * (pair / 8) + half + 2 * (pair % 8) + bit;
}

// One lane's share of a unit.
struct lane_weights {
    u32 words[W_BITS];
    u32 scales[LANE_SCALE_BYTES / 4 + 1];
    u32 zeros[LANE_ZERO_BYTES / 4 + 1];
};

template <int BYTES> DEVICE void load_vector(u32 *to, const u8 *from) {
    if constexpr (BYTES == 16) {
        uint4 v = *(const uint4 *)from;
        to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    } else if constexpr (BYTES == 8) {
        uint2 v = *(const uint2 *)from;
        to[0] = v.x, to[1] = v.y;
    } else if constexpr (BYTES == 4) {
        to[0] = *(const u32 *)from;
    } else if constexpr (BYTES == 2) {
        to[0] = *(const u16 *)from;
    }
}

// Where a lane's share of a unit lies in a run of one tile's chunks.
struct lane_offsets {
    u32 words, third_word, scales, zeros;
};

DEVICE lane_offsets offsets_of(u32 unit, int lane, u32 base = 0) {
    u32 chunk = base + unit / CHUNK_UNITS * CHUNK_BYTES;
    u32 words = chunk + unit % CHUNK_UNITS * UNIT_BYTES;
    return {words + word_offset(lane, 0), words + word_offset(lane, 2),
            chunk + scale_offset(lane / 4), chunk + zero_offset(lane / 4)};
}

DEVICE lane_offsets kept(lane_offsets at) {
    return {kept(at.words), W_BITS == 3 ? kept(at.third_word) : 0, W_GROUP ? kept(at.scales) : 0,
            W_ZEROS ? kept(at.zeros) : 0};
}

// Loads the unit that lies `unit` further on. Either that, or the unit of `at`, starts a chunk.
DEVICE lane_weights load_weights(const u8 *chunks, u32 unit, const lane_offsets &at) {
    const u8 *chunk = chunks + (u64)(unit / CHUNK_UNITS) * CHUNK_BYTES;
    const u8 *words = chunk + unit % CHUNK_UNITS * UNIT_BYTES;
    lane_weights w;
    constexpr int AT_ONCE = FP4_PLACEMENT ? 1 : W_BITS >= 4 ? 4 : 2;
    UNROLL for (int word = 0; word + AT_ONCE <= W_BITS; word += AT_ONCE) {
        load_vector<4 * AT_ONCE>(w.words + word, words + word_offset(0, word) + at.words);
    }
    if constexpr (W_BITS == 3)
        load_vector<4>(w.words + 2, words + at.third_word);
    load_vector<LANE_SCALE_BYTES>(w.scales, chunk + at.scales);
    load_vector<LANE_ZERO_BYTES>(w.zeros, chunk + at.zeros);
    return w;
}

DEVICE int group_of_step(int step) { return step * GROUPS / 4; }

DEVICE u32 element_code(const lane_weights &w, int step, int row, int i) {
    u32 code = 0;
    UNROLL for (int bit = 0; bit < W_BITS; bit++) {
        int position = bit_position(step, row, i, bit);
        code |= (w.words[position / 32] >> position % 32 & 1) << bit;
    }
    return code;
}

template <int BYTES> DEVICE u32 field_of(const u32 *words, int index) {
    return words[index * BYTES / 4] >> index * BYTES % 4 * 8 & (u32)((1ull << 8 * BYTES) - 1);
}

DEVICE u32 stored_scale(const lane_weights &w, int group, int row) {
    return field_of<SCALE_BYTES>(w.scales, 2 * group + row);
}

DEVICE int zero_point(const lane_weights &w, int group, int row) {
    return W_ZEROS ? (short)field_of<ZERO_BYTES>(w.zeros, 2 * group + row) : DEFAULT_ZERO;
}

DEVICE float float_scale(u32 bits) { return widen_float(bits, W_SCALE_TYPE); }

DEVICE u32 float_scale_bits(float scale) {
    if (W_SCALE_TYPE == FORMAT_F32)
        return as_bits(scale);
    return W_SCALE_TYPE == FORMAT_BF16 ? pack_bf16(scale, 0) : pack_f16(scale, 0);
}

DEVICE u32 mx_scale_code(u32 stored, int shift) { return (stored + shift + MX_GAIN - 127) & 255; }

// The checkpoint's own block scale.
DEVICE float scale_value(u32 stored, int shift) {
    if (W_IS_MX)
        return e8m0_to_float(mx_scale_code(stored, shift));
    if (W_FORMAT == FORMAT_NVFP4)
        return f16_to_float(stored << 7) * 0x1p-7f;
    return W_GROUP ? scalbnf(float_scale(stored), shift) : 1.0f;
}

DEVICE int source_row(int packed_row, int n, bool split_halves) {
    return split_halves ? packed_row / 2 + packed_row % 2 * (n / 2) : packed_row;
}
