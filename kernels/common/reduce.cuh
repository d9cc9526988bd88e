// Adds the parts of a K split in a fixed order, and stores the result.
//
// Each block of a cluster holds float4 [PARTS][token group][weight tile][lane] in shared memory.
#pragma once

#include "common/epilogue.cuh"

constexpr int FRAGMENTS = WEIGHT_TILES * TOKEN_GROUPS;

DEVICE int partial_index(int part, int weight_tile, int token_group, int lane) {
    return (part * FRAGMENTS + token_group * WEIGHT_TILES + weight_tile) * 32 + lane;
}

DEVICE u32 shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void add_to(float4 &sum, float4 v) {
    sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
}

#if __CUDA_ARCH__ >= 900
DEVICE u32 address_in_block(const void *local, int rank) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(local)), "r"(rank));
    return address;
}
#endif

DEVICE float4 load_from_block(const float4 *local, int rank) {
    float4 v = {};
#if __CUDA_ARCH__ >= 900
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "r"(address_in_block(local, rank)));
#endif
    return v;
}

// The `warps` warps of each of `blocks` blocks share out the fragments.
template <int PARTS>
DEVICE void reduce_and_store(const gemm_args &args, const epilogue_table &table, const tile &at,
                             const float4 *partials, int rank, int blocks, int warp, int warps) {
    int lane = threadIdx.x % 32, live = divide_up(at.count, 8) * WEIGHT_TILES;
    _Pragma("unroll 2") for (int f = warp * blocks + rank; f < live; f += warps * blocks) {
        const float4 *first = partials + f * 32 + lane;
        float4 sum = {};
        if (blocks == 1) {
            UNROLL for (int part = 0; part < PARTS; part++)
                add_to(sum, first[part * FRAGMENTS * 32]);
        } else {
            _Pragma("unroll 2") for (int block = 0; block < blocks; block++) {
                UNROLL for (int part = 0; part < PARTS; part++)
                    add_to(sum, load_from_block(first + part * FRAGMENTS * 32, block));
            }
        }
        store_fragment(args, table, at, f % WEIGHT_TILES, f / WEIGHT_TILES, lane, sum);
    }
}
