// From an accumulator in tensor memory to Y. A warp has 32 channels of each panel, and turns them
// round in its own part of shared memory, so that every lane stores 16 bytes of one row.
#pragma once

#include "common/epilogue.cuh"
#include "sm100/budget.h"
#include "sm100/instructions.cuh"

constexpr int STAGING_PITCH = STAGING_ROW_BYTES(OUT_BYTES);
constexpr int BATCH_GROUPS = BLOCK_M % 32 ? 2 : 4; // of eight tokens, in registers at once
static_assert(TCGEN05_STAGING_BYTES(OUT_BYTES) <= STAGING_BYTES,
              "the planner's staging is too small");

DEVICE u32 output_offset(u32 channel) { return (IS_GATED ? channel / 2 : channel) * OUT_BYTES; }

DEVICE void stage_pair(u8 *to, float2 v) {
    if (OUT_BYTES == 4 && IS_GATED)
        *(float *)to = v.x;
    else if (OUT_BYTES == 4)
        *(float2 *)to = v;
    else if (IS_GATED)
        *(u16 *)to = round_pair(v);
    else
        *(u32 *)to = round_pair(v);
}

DEVICE void store_staged(const gemm_args &args, const epilogue_table &table, u8 *staging,
                         const channel_pair channels[2], const float4 sums[2][BATCH_GROUPS],
                         int first_token, u32 lane) {
    UNROLL for (int i = 0; i < 2 * BATCH_GROUPS; i++) {
        int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        float x_scale = table.x_scale[first_token + row],
              weight = table.row_weight[first_token + row];
        UNROLL for (int j = 0; j < 2; j++) {
            float4 v = sums[j][i / 2];
            float2 pair = i % 2 ? make_float2(v.y, v.w) : make_float2(v.x, v.z);
            stage_pair(
                staging + row * STAGING_PITCH + output_offset(16 * j + lane / 4 * 2),
                finish_pair(args, channels[j], pair, x_scale, weight,
                            load_residual(args, table, first_token + row, channels[j].channel)));
        }
    }
    __syncwarp();
    constexpr u32 PIECES = (IS_GATED ? 1 : 2) * OUT_BYTES; // of 16 bytes, in a row
    u32 channel = channels[0].channel / 32 * 32 + lane % PIECES * (32 / PIECES);
    UNROLL for (u32 i = 0; i < 8 * BATCH_GROUPS * PIECES; i += 32) {
        u32 row = (i + lane) / PIECES;
        uint4 piece = *(const uint4 *)(staging + row * STAGING_PITCH + lane % PIECES * 16);
        u8 *y = table.y_row[first_token + row];
        if (y && channel < args.n)
            *(uint4 *)(y + (u64)(IS_GATED ? channel / 2 : channel) * OUT_BYTES) = piece;
    }
    __syncwarp();
}

// `columns` is the panel's accumulator, at lane 0.
DEVICE void store_panel(const gemm_args &args, const epilogue_table &table, u8 *staging,
                        const tile &at, int panel, u32 columns, int warp, int lane) {
    channel_pair channels[2];
    UNROLL for (int j = 0; j < 2; j++) {
        channels[j] = channels_of(table, at, 8 * panel + 2 * warp + j, lane);
    }
    NO_UNROLL for (int token = 0; token < at.count; token += 8 * BATCH_GROUPS) {
        float4 sums[2][BATCH_GROUPS];
        UNROLL for (int i = 0; i < BATCH_GROUPS; i++) {
            int j = i % 2, group = i / 2 * 2;
            load_from_tensor(&sums[j][group],
                             columns + (32 * warp + 16 * j << 16) + token + 8 * group);
        }
        wait_for_tensor_loads();
        if (args.staged_stores) {
            store_staged(args, table, staging + warp * 32 * STAGING_PITCH, channels, sums, token,
                         lane);
            continue;
        }
        UNROLL for (int i = 0; i < 2 * BATCH_GROUPS; i++) {
            store_fragment(args, table, channels[i % 2], token / 8 + i / 2, lane,
                           sums[i % 2][i / 2]);
        }
    }
}
