// Multiplies one shared-memory stage with mma.sync. WARPS_N warps divide the weight tiles, and
// WARPS_K take the stage's units in turn.
//
// A stage is [weight tile][chunks], then [token][BLOCK_K] with rows padded against bank conflicts.
#pragma once

#include "common/decode.cuh"
#include "common/epilogue.cuh"

constexpr int MMA_WARPS = WARPS_N * WARPS_K;
constexpr int WARP_TILES = WEIGHT_TILES / WARPS_N;
constexpr int TILE_BYTES = BLOCK_K / CHUNK_K * CHUNK_BYTES;
constexpr int X_OFFSET = WEIGHT_TILES * TILE_BYTES;
constexpr int X_ROW_BYTES = 2 * BLOCK_K + 16;
static_assert(X_OFFSET + BLOCK_M * X_ROW_BYTES <= STAGE_BYTES, "the planner's stage is too small");
static_assert(WARP_TILES * WARPS_N == WEIGHT_TILES && BLOCK_K % (64 * WARPS_K) == 0,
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

// Where a lane finds its warp's first unit of a stage.
struct stage_reader {
    const u8 *stages;
    lane_offsets weights;
    u32 tokens; // a shared address, in stage 0
    int column;
};

DEVICE stage_reader reader_of(const u8 *stages, u32 warp, u32 lane) {
    u32 unit = warp / WARPS_N % WARPS_K;
    u32 tokens = X_OFFSET + lane % 8 * X_ROW_BYTES + lane / 8 * 16 + unit * 128;
    return {stages, kept(offsets_of(unit, lane, warp % WARPS_N * WARP_TILES * TILE_BYTES)),
            kept(shared_address(stages) + tokens), 64 * (int)unit};
}

// `columns` is a multiple of 32, and at least BLOCK_K if WHOLE. Rows past the tile's edges may hold
// any bytes: they reach only sums that are never stored.
template <bool WHOLE>
DEVICE void multiply_units(warp_sums &sums, const stage_reader &reader, int stage, int columns) {
    const u8 *weights = reader.stages + stage * STAGE_BYTES;
    u32 tokens = reader.tokens + stage * STAGE_BYTES;
    columns -= reader.column;
    UNROLL for (int unit = 0; unit < BLOCK_K / 64; unit += WARPS_K) {
        if (!WHOLE && 64 * unit >= columns)
            return;
        lane_weights w[WARP_TILES];
        UNROLL for (int i = 0; i < WARP_TILES; i++) {
            w[i] = load_weights(weights + i * TILE_BYTES, unit, reader.weights);
        }
        UNROLL for (int half = 0; half < 2; half++) {
            if (!WHOLE && 64 * unit + 32 * half >= columns)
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

// The warps' partial sums are float4 [WARPS_K][fragment][lane] in shared memory.
constexpr int FRAGMENTS = WEIGHT_TILES * TOKEN_GROUPS;

DEVICE void write_partials(float4 *partials, const warp_sums &sums, u32 warp, int lane) {
    partials += (warp / WARPS_N * FRAGMENTS + warp % WARPS_N * WARP_TILES) * 32 + lane;
    UNROLL for (int i = 0; i < WARP_TILES * TOKEN_GROUPS; i++) {
        int weight_tile = i % WARP_TILES, group = i / WARP_TILES;
        partials[(group * WEIGHT_TILES + weight_tile) * 32] = sums.of[weight_tile][group];
    }
}

DEVICE float4 add_partials(const float4 *partials, int fragment, int lane) {
    partials += fragment * 32 + lane;
    float4 sum = *partials;
    UNROLL for (int part = 1; part < WARPS_K; part++) {
        add_to(sum, partials[part * FRAGMENTS * 32]);
    }
    return sum;
}

DEVICE void store_partials(const gemm_args &args, const epilogue_table &table, const tile &at,
                           const float4 *partials, int warp, int lane) {
    NO_UNROLL for (u32 f = warp; f < live_fragments(at); f += MMA_WARPS) {
        store_fragment(args, table, at, f, lane, add_partials(partials, f, lane));
    }
}
