// Where the fields of a GGUF block lie. A block is aligned to two bytes.
#pragma once

#include "pack/tile.cuh"

constexpr int BLOCK_COLS = W_HAS_SMALL_SCALES ? 256 : W_GROUP;
constexpr int BLOCK_GROUPS = BLOCK_COLS / W_GROUP;
constexpr int LEVELS = 1 + W_HAS_MINIMA; // of scales and of minima
constexpr int BLOCK_BYTES =
    BLOCK_COLS * W_BITS / 8 + LEVELS * (2 + W_HAS_SMALL_SCALES * BLOCK_GROUPS * SMALL_BITS / 8);

// Counted in bits from the start of the block. A piece lies within one byte.
struct bit_piece {
    int at, width;
};

struct block_field {
    bit_piece low, high;
};

// NVRTC has been seen to leave an omitted member undefined, so the empty piece is spelt out.
DEVICE block_field whole(bit_piece piece) { return {piece, {0, 0}}; }

DEVICE u8 *block_of(const pack_args &args, int source, int column) {
    return args.data + source * args.data_stride + (i64)(column / BLOCK_COLS) * BLOCK_BYTES;
}

// Of d, and then dmin.
DEVICE int factor_offset(int level) { return W_FORMAT == FORMAT_Q6_K ? 208 : 2 * level; }

// In each `span` elements, the first half are the low nibbles.
DEVICE bit_piece split_nibble(int first_byte, u32 span, u32 i) {
    u32 byte = first_byte + i / span * (span / 2) + i % (span / 2);
    return {(int)(8 * byte + i % span / (span / 2) * 4), 4};
}

DEVICE block_field code_field(int i) {
    switch (W_FORMAT) {
    case FORMAT_Q2_0:
    case FORMAT_Q8_0:
        return whole({16 + i * W_BITS, W_BITS});
    case FORMAT_Q5_0:
        return {split_nibble(6, 32, i), {16 + i, 1}};
    case FORMAT_Q4_K:
        return whole(split_nibble(16, 64, i));
    case FORMAT_Q5_K:
        return {split_nibble(48, 64, i), {8 * (16 + i % 32) + i / 32, 1}};
    case FORMAT_Q6_K:
        return {split_nibble(0, 128, i), {8 * (128 + i / 128 * 32 + i % 32) + i % 128 / 32 * 2, 2}};
    case FORMAT_IQ4_XS:
        return whole(split_nibble(8, 32, i));
    default:
        return whole(split_nibble(2, 32, i));
    }
}

// The small integer of group j.
DEVICE block_field small_field(int level, int j) {
    if (W_FORMAT == FORMAT_Q6_K)
        return whole({8 * (192 + j), 8});
    if (W_FORMAT == FORMAT_IQ4_XS)
        return {{32 + 4 * j, 4}, {16 + 2 * j, 2}};
    int shared = 8 * (4 + 4 * level + j % 4);
    return j < 4 ? whole({shared, 6}) : block_field{{8 * (8 + j) + 4 * level, 4}, {shared + 6, 2}};
}

DEVICE u32 read_piece(const u8 *block, bit_piece piece) {
    return piece.width ? block[piece.at / 8] >> piece.at % 8 & ((1 << piece.width) - 1) : 0;
}

DEVICE u32 read_field(const u8 *block, block_field field) {
    return read_piece(block, field.low) | read_piece(block, field.high) << field.low.width;
}

DEVICE void write_piece(u8 *block, bit_piece piece, u32 value) {
    u32 mask = ((1 << piece.width) - 1) << piece.at % 8;
    if (piece.width)
        block[piece.at / 8] = (block[piece.at / 8] & ~mask) | (value << piece.at % 8 & mask);
}

// Fields share bytes, so one thread must write a whole block.
DEVICE void write_field(u8 *block, block_field field, u32 value) {
    write_piece(block, field.low, value);
    write_piece(block, field.high, value >> field.low.width);
}
