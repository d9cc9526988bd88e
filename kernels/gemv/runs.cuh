// A warp's way through its share of the steps, and from the partial sums to a run's results.
//
// Each warp fills its own ring with bulk copies, so the warps never wait for each other. All eight
// columns of mma's B operand hold the one row. A run's last step may be short of a chunk.
#pragma once

#include "common/decode.cuh"
#include "gemv/rows.cuh"
#include "mma/instruction.cuh"

DEVICE void start_ring(const gemm_args &gemm, u32 warp) {
    if (threadIdx.x % 32 < gemm.stages)
        barrier_init(&header().full[warp][threadIdx.x % 32], 1);
    publish_barriers();
    __syncwarp();
}

// A slot's chunks are neighbours in its expert's slice.
struct step_loader {
    const u8 *from;
    int left;                   // steps of the warp's share; negative once the ring drains
    int chunks_left, runs_left; // in the run, and in the slot
    u32 live_index;
};

DEVICE const u8 *first_chunk(const gemm_args &gemm, const block_work &work, u32 live_index) {
    tile at = {(int)of_slot(work.expert, live_index), 0, 0, 0};
    return chunks_of(gemm, at, work.first_tile);
}

DEVICE void load_step(step_loader &loader, const gemm_args &gemm, const block_work &work, u32 warp,
                      u32 stage) {
    if (loader.left-- <= 0)
        return;
    int bytes = min(loader.chunks_left, STEP_CHUNKS) * CHUNK_BYTES;
    if (elect_one()) {
        u64 *full = &header().full[warp][stage];
        barrier_expect(full, bytes);
        copy_bulk(ring_of(gemm, warp) + stage * STEP_BYTES, loader.from, bytes, full,
                  cache_policy(true));
    }
    loader.from += bytes;
    if ((loader.chunks_left -= STEP_CHUNKS) > 0)
        return;
    loader.chunks_left = gemm.chunks;
    if (SUMS_SLOTS && --loader.runs_left == 0) {
        loader.from = first_chunk(gemm, work, ++loader.live_index);
        loader.runs_left = work.tiles;
    }
}

DEVICE step_loader fill_ring(const gemm_args &gemm, const block_work &work, u32 warp) {
    u32 done = work.step * STEP_CHUNKS;
    step_loader loader = {
        first_chunk(gemm, work, work.live_index) + (work.tile * gemm.chunks + done) * CHUNK_BYTES,
        work.steps, (int)(gemm.chunks - done), (int)(work.tiles - work.tile), work.live_index};
    NO_UNROLL for (int stage = 0; stage < gemm.stages; stage++) {
        load_step(loader, gemm, work, warp, stage);
    }
    return loader;
}

// Two chains of sums, since each mma must wait for the one before it. With any group scales still
// to apply, a step's sums start from zero.
template <int UNITS>
DEVICE void multiply_units(float4 (&totals)[2], const u8 *chunks, const lane_offsets &at,
                           const u8 *operands) {
    constexpr bool SCALES_SUMS = WIDENS_FP8 || LATE_SCALES;
    float4 unscaled[2] = {}, *sums = SCALES_SUMS ? unscaled : totals;
    lane_weights w;
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
        w = load_weights(chunks, unit, at);
        UNROLL for (int step = 0; step < 4; step += 2) {
            u32 b[4];
            load_matrices(b, shared_address(operands) + threadIdx.x % 32 / 8 * 16 + 128 * unit +
                                 32 * step);
            UNROLL for (int i = 0; i < 2; i++) {
                u32 a[4];
                if constexpr (WIDENS_FP8) {
                    UNROLL for (int j = 0; j < 4; j++) a[j] =
                        e4m3_to_f16_pair(w.words[2 * (step + i) + j % 2] >> j / 2 * 16);
                } else {
                    decode_step(w, step + i, a);
                }
                mma(sums[i], a, b + 2 * i);
            }
        }
    }
    if constexpr (SCALES_SUMS) {
        float x_scale = STEP_SCALES ? *(const float *)(operands + 2 * BLOCK_K) : 1.0f;
        auto scale = [&](int row) { return W_GROUP ? group_scale(w, 0, row) * x_scale : x_scale; };
        totals[0].x = fmaf(sums[0].x + sums[1].x, scale(0), totals[0].x);
        totals[0].z = fmaf(sums[0].z + sums[1].z, scale(1), totals[0].z);
    }
}

// The whole block calls it, and may then read the partial sums.
DEVICE void multiply_share(step_loader loader, const gemm_args &gemm, block_work at, u32 warp) {
    u32 lane = threadIdx.x % 32;
    lane_offsets offsets = kept(offsets_of(0, lane));
    ring_cursor cursor = {0, 0};
    for (; at.steps > 0; at.run++, at.step = 0) {
        const u8 *operands =
            staged_rows(gemm) + (at.live_index * run_steps(gemm) + at.step) * OPERAND_STEP_BYTES;
        float4 sums[2] = {};
        NO_UNROLL for (int chunks = gemm.chunks - at.step * STEP_CHUNKS; chunks > 0 && at.steps > 0;
                       chunks -= STEP_CHUNKS, at.steps--, operands += OPERAND_STEP_BYTES) {
            const u8 *held = ring_of(gemm, warp) + cursor.stage * STEP_BYTES;
            barrier_wait(&header().full[warp][cursor.stage], cursor.parity);
            if (chunks >= STEP_CHUNKS)
                multiply_units<BLOCK_K / 64>(sums, held, offsets, operands);
            else
                multiply_units<CHUNK_UNITS>(sums, held, offsets, operands);
            __syncwarp();
            load_step(loader, gemm, at, warp, cursor.stage);
            advance(cursor, gemm.stages);
        }
        if (lane % 4 == 0)
            header().partials[warp + at.run][lane / 4] =
                make_float2(sums[0].x + sums[1].x, sums[0].z + sums[1].z);
        if (SUMS_SLOTS && ++at.tile == at.tiles)
            at.tile = 0, at.live_index++;
    }
    __syncthreads();
}

// Thread 8r + g finishes channels 2g and 2g + 1 of run r. Those past the last run repeat it.
struct own_run {
    u32 run, live_index;
    bool is_own;
    int2 info[2]; // row_info
    u32 bias[2];
    u32 channel;
    u32 first_warp, last_warp; // that have a part of it
};

DEVICE own_run request_run(const gemm_args &gemm, const block_work &work) {
    own_run own = {min(threadIdx.x / 8, work.live * work.tiles - 1)};
    own.is_own = own.run == threadIdx.x / 8;
    own.live_index = SUMS_SLOTS ? quotient(own.run, work.tiles) : 0;
    own.channel =
        16 * (work.first_tile + own.run - own.live_index * work.tiles) + threadIdx.x % 8 * 2;
    own.first_warp = quotient(own.run * run_steps(gemm), work.share);
    own.last_warp = quotient((own.run + 1) * run_steps(gemm) - 1, work.share);
    tile at = {(int)of_slot(work.expert, own.live_index)};
    UNROLL for (int i = 0; i < 2; i++) {
        int row = min(own.channel + i, gemm.n - 1);
        own.info[i] = load_row_info(slice_of(gemm, at) + gemm.row_info_offset, row);
        own.bias[i] = load_bias(gemm, at.expert, row);
    }
    return own;
}

// The warps' parts are added in the order of K.
DEVICE float2 finish_run(const gemm_args &gemm, const own_run &own, float x_scale, float row_weight,
                         uint2 residual) {
    float2 sums = {};
    _Pragma("unroll 4") for (u32 warp = own.first_warp; warp <= own.last_warp; warp++) {
        float2 part = header().partials[warp + own.run][threadIdx.x % 8];
        sums.x += part.x, sums.y += part.y;
    }
    int type = gemm.epilogue.bias_type;
    channel_pair c = {{scalbnf(1.0f, own.info[0].y), scalbnf(1.0f, own.info[1].y)},
                      {as_float(own.info[0].x), as_float(own.info[1].x)},
                      {widen_float(own.bias[0], type), widen_float(own.bias[1], type)}};
    return finish_pair(gemm, c, sums, x_scale, row_weight, residual);
}
