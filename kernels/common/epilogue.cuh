// From FP32 sums to Y. What a tile needs is fetched into a table while its main loop runs.
//
// A fragment is 16 channels by 8 tokens. Lane 4g + t holds, in x, y, z and w, channel 2g for tokens
// 2t and 2t + 1, then channel 2g + 1 for the same two.
#pragma once

#include "common/activation.cuh"
#include "common/tiles.cuh"

constexpr bool GATED = ACTIVATION >= ACT_SWIGLU;
constexpr int TOKEN_GROUPS = BLOCK_M / 8;

struct __align__(16) epilogue_table {
    float factor[BLOCK_N], scale[BLOCK_N], bias[BLOCK_N];
    float x_scale[BLOCK_M], row_weight[BLOCK_M];
    int y_row[BLOCK_M]; // -1 past the tile's last row
};

// `decoded`: the sums are of weights that still carry their row's shift, less `extra_shift`.
DEVICE void fill_epilogue_table(epilogue_table &table, const gemm_args &args, const tile &at,
                                bool decoded, int extra_shift, int thread, int threads) {
    const row_info *infos = (const row_info *)(slice_of(args, at) + args.row_info_offset);
    _Pragma("unroll 1") for (int i = thread; i < BLOCK_N + BLOCK_M; i += threads) {
        if (i < BLOCK_N) {
            int row = min(at.channel + i, args.n - 1);
            row_info info = infos[row];
            i64 bias_index = (i64)at.expert * args.n + source_row(row, args.n, args.split_halves);
            table.bias[i] = args.bias ? load_float(args.bias, bias_index, args.bias_type) : 0.0f;
            table.factor[i] = decoded ? scalbnf(1.0f, info.shift + extra_shift) : 1.0f;
            table.scale[i] = info.scale;
        } else {
            int token = i - BLOCK_N, position = at.first + min(token, at.count - 1);
            int x_row = x_row_of(args, position), y_row = y_row_of(args, position);
            float x_scale = args.x_row_scales ? args.x_row_scales[x_row] : 1.0f;
            float tensor_scale = args.x_tensor_scale ? *args.x_tensor_scale : 1.0f;
            table.row_weight[token] = args.row_weights ? args.row_weights[y_row] : 1.0f;
            table.x_scale[token] = x_scale * tensor_scale;
            table.y_row[token] = token < at.count ? y_row : -1;
        }
    }
}

DEVICE bool has_token_factors(const gemm_args &args) {
    return args.x_row_scales || args.x_tensor_scale || args.row_weights;
}

// Two neighbouring channels.
struct channel_pair {
    float2 factor, scale, bias;
};

DEVICE channel_pair channels_at(const epilogue_table &table, int channel) {
    return {*(const float2 *)&table.factor[channel], *(const float2 *)&table.scale[channel],
            *(const float2 *)&table.bias[channel]};
}

// A gated activation leaves its one result in x.
DEVICE float2 finish_pair(const channel_pair &c, float2 sums, float x_scale, float row_weight) {
    float a = fmaf(sums.x * (c.factor.x * x_scale), c.scale.x, c.bias.x);
    float b = fmaf(sums.y * (c.factor.y * x_scale), c.scale.y, c.bias.y);
    return make_float2(row_weight * activate(ACTIVATION, a, b),
                       row_weight * activate(ACTIVATION, b, a));
}

DEVICE u32 round_pair(float2 v) {
    return OUT_TYPE == FORMAT_BF16 ? pack_bf16(v.x, v.y) : pack_f16(v.x, v.y);
}

DEVICE void store_pair(const gemm_args &args, int y_row, int channel, float2 v) {
    constexpr int BYTES = OUT_TYPE == FORMAT_F32 ? 4 : 2;
    u8 *to = args.y + y_row * args.y_stride + (i64)(GATED ? channel / 2 : channel) * BYTES;
    bool both = !GATED && channel + 1 < args.n;
    if (OUT_TYPE == FORMAT_F32) {
        if (both && args.paired_stores) {
            *(float2 *)to = v;
        } else {
            ((float *)to)[0] = v.x;
            if (both)
                ((float *)to)[1] = v.y;
        }
        return;
    }
    u32 bits = round_pair(v);
    if (both && args.paired_stores) {
        *(u32 *)to = bits;
    } else {
        ((u16 *)to)[0] = bits;
        if (both)
            ((u16 *)to)[1] = bits >> 16;
    }
}

DEVICE void store_fragment(const gemm_args &args, const epilogue_table &table, const tile &at,
                           int weight_tile, int token_group, int lane, float4 sums) {
    int channel = 16 * weight_tile + lane / 4 * 2;
    channel_pair c = channels_at(table, channel);
    UNROLL for (int i = 0; i < 2; i++) {
        int token = 8 * token_group + lane % 4 * 2 + i;
        float2 v = finish_pair(c, i ? make_float2(sums.y, sums.w) : make_float2(sums.x, sums.z),
                               table.x_scale[token], table.row_weight[token]);
        int y_row = table.y_row[token];
        if (y_row >= 0 && at.channel + channel < args.n)
            store_pair(args, y_row, at.channel + channel, v);
    }
}
