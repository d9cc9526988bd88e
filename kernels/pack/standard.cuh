// Addresses in a matrix in standard form.
#pragma once

#include "common/packing.cuh"

DEVICE u8 *scale_address(const pack_args &args, int row, int group) {
    if (args.tiled_scales) {
        i64 tile = row / 128 * (args.scale_stride / 4) + group / 4;
        return args.scales + 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + group % 4;
    }
    return args.scales + row / args.group_rows * args.scale_stride + (i64)group * SCALE_BYTES;
}

DEVICE short *zero_address(const pack_args &args, int row, int group) {
    return (short *)(args.zero_points + row * args.zero_stride) + group;
}

DEVICE int group_of_column(int column) { return W_GROUP ? column / (W_GROUP + !W_GROUP) : 0; }
