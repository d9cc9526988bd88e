// Multiplies one shared-memory stage with mma.sync. WARPS_N warps divide the weight tiles, and
// WARPS_K take the stage's units in turn.
//
// A stage is [weight tile][chunks], then [token][BLOCK_K] with rows padded against bank conflicts.
#pragma once

#include "common/decode.cuh"
#include "common/reduce.cuh"

constexpr int MMA_WARPS = WARPS_N * WARPS_K;
constexpr int WARP_TILES = WEIGHT_TILES / WARPS_N;
constexpr int WARP_UNITS = BLOCK_K / 64 / WARPS_K;
constexpr int TILE_BYTES = BLOCK_K / CHUNK_K * CHUNK_BYTES;
constexpr int X_OFFSET = WEIGHT_TILES * TILE_BYTES;
constexpr int X_ROW_BYTES = 2 * BLOCK_K + 16;
static_assert(X_OFFSET + BLOCK_M * X_ROW_BYTES <= STAGE_BYTES, "the planner's stage is too small");
static_assert(WARP_TILES * WARPS_N == WEIGHT_TILES && WARP_UNITS * WARPS_K * 64 == BLOCK_K,
              "the warps must divide the tile");

struct warp_sums {
    float4 of[WARP_TILES][TOKEN_GROUPS];
};

DEVICE void mma(float4 &c, const u32 a[4], const u32 b[2]) {
#if __CUDA_ARCH__ < 800
    UNROLL for (int half = 0; half < 2; half++) asm(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
        "{%0, %1, %2, %3};" : "+f"(c.x),
        "+f"(c.y), "+f"(c.z), "+f"(c.w) : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#else
#if OPERAND == OPERAND_BF16
#define MMA_TYPES "bf16.bf16"
#else
#define MMA_TYPES "f16.f16"
#endif
    asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA_TYPES ".f32 {%0, %1, %2, %3},"
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

// Eight tokens by 32 columns.
DEVICE void load_tokens(u32 b[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(address)
                 : "memory");
}

template <bool WHOLE>
DEVICE void multiply_units(warp_sums &sums, const u8 *stage, int columns, int warp, int lane) {
    const u8 *weights = stage + warp % WARPS_N * WARP_TILES * TILE_BYTES;
    u32 tokens = shared_address(stage) + X_OFFSET + lane % 8 * X_ROW_BYTES + lane / 8 * 16;
    UNROLL for (int turn = 0; turn < WARP_UNITS; turn++) {
        u32 unit = turn * WARPS_K + (u32)warp / WARPS_N % WARPS_K;
        if (!WHOLE && 64 * (int)unit >= columns)
            return;
        lane_weights w[WARP_TILES];
        UNROLL for (int i = 0; i < WARP_TILES; i++) w[i] =
            load_weights(weights + i * TILE_BYTES, unit, lane);
        UNROLL for (int half = 0; half < 2; half++) {
            if (!WHOLE && 64 * (int)unit + 32 * half >= columns)
                return;
            u32 a[WARP_TILES][2][4];
            UNROLL for (int i = 0; i < 2 * WARP_TILES; i++)
                decode_step(w[i / 2], 2 * half + i % 2, a[i / 2][i % 2]);
            UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
                u32 b[4];
                load_tokens(b, tokens + group * 8 * X_ROW_BYTES + unit * 128 + half * 64);
                UNROLL for (int step = 0; step < 2; step++) {
                    UNROLL for (int i = 0; i < WARP_TILES; i++)
                        mma(sums.of[i][group], a[i][step], b + 2 * step);
                }
            }
        }
    }
}

// `columns` is a multiple of 32. Rows past the tile's edges may hold any bytes: they reach only
// sums that are never stored.
DEVICE void multiply_stage(warp_sums &sums, const u8 *stage, int columns, int warp, int lane) {
    if (columns >= BLOCK_K)
        multiply_units<true>(sums, stage, columns, warp, lane);
    else
        multiply_units<false>(sums, stage, columns, warp, lane);
}

DEVICE void write_partials(float4 *partials, const warp_sums &sums, int warp, int lane) {
    UNROLL for (int i = 0; i < WARP_TILES; i++) {
        int weight_tile = warp % WARPS_N * WARP_TILES + i;
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++)
            partials[partial_index(warp / WARPS_N, weight_tile, group, lane)] = sums.of[i][group];
    }
}
