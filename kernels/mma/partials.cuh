// A K split with no clusters. The blocks of each part write their FP32 sums to the workspace, as
// float4 [part][8 tokens][weight tile][lane]. Then finish.cu adds the parts in order, so that the
// result is the same in every run, and no counter has to be cleared.
#pragma once

#include "common/epilogue.cuh"

// Of a fragment of the tile, in the dense layout.
DEVICE float4 *partial_at(const gemm_args &args, const tile &at, u32 part, u32 group,
                          u32 weight_tile, u32 lane) {
    u64 row = (u64)part * divide_up(args.m, 8) + (u32)at.first / 8 + group;
    u64 fragment = row * divide_up(args.n, 16) + (u32)at.channel / 16 + weight_tile;
    return (float4 *)args.partials + fragment * 32 + lane;
}
