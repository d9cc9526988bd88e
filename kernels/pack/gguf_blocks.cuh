// The fields of this kernel's GGUF type. A block is aligned to two bytes.
#pragma once

#include "pack/tile.cuh"

constexpr int BLOCK_COLS = W.block, BLOCK_GROUPS = BLOCK_COLS / W_GROUP;

DEVICE u8 *block_of(const pack_args &args, int source, int column) {
    constexpr int BLOCK_BYTES = W.gguf.bytes;
    return args.data + source * args.data_stride + (i64)(column / BLOCK_COLS) * BLOCK_BYTES;
}

// Of d, and then dmin.
DEVICE int factor_offset(int level) {
    constexpr int FIRST = W.gguf.factors_at;
    return FIRST + 2 * level;
}

DEVICE block_field code_field(int i) {
    constexpr block_array CODES = W.gguf.codes;
    return array_field(CODES, i);
}

// The small integer of group j.
DEVICE block_field small_field(int level, int j) {
    constexpr block_array SMALL = W.gguf.small;
    return array_field(SMALL, level * BLOCK_GROUPS + j);
}
