/* From a strip's sums to a row of Y. */
#ifndef NIB_SIMD_EPILOGUE_H
#define NIB_SIMD_EPILOGUE_H

#include "cpu/simd/activation.h"
#include "cpu/simd/decode.h"
#include "cpu/simd/input.h"

/* A double holds any element times any block scale, and the product of any two. */
INLINE void read_in_doubles(const weight_strip *w, int64_t block, double weights[BLOCK][STRIP]) {
    const kernel_shape shape = {ROUTE_F32, w->packing->form};
    int words = part_words(shape);
    decoded_chunk chunk;
    decode_chunk(w, ROUTE_F32, block, 1, (prefetcher){w->panels[0]}, &chunk);
    ROLLED (int vector = 0; vector < STRIP_VECTORS; vector++)
        for (int half = 0; half < shape.form.parts; half++) {
            const vbits *part = decoded_at(&chunk, shape, vector, 0) + half * part_vectors(shape);
            float elements[LANES], scales[LANES], offsets[LANES];
            store(scales, decoded_scales(shape, part).scale);
            store(offsets, decoded_scales(shape, part).offset);
            for (int word = 0; word < words; word++) {
                store(elements, (vfloat)part[scale_vectors(shape) + word]);
                VECTORISED (int i = 0; i < LANES; i++)
                    weights[half * words + word][vector * LANES + i] =
                        (double)elements[i] * scales[i] + offsets[i];
            }
        }
}

/* For the rows whose bits are set, which share the work of decoding. */
OUTLINE void sum_in_doubles(const weight_strip *w, const output_row *rows, uint32_t chosen,
                            double (*sums)[STRIP]) {
    for (int64_t block = 0; block < w->packing->blocks; block++) {
        double weights[BLOCK][STRIP], x[BLOCK];
        read_in_doubles(w, block, weights);
        int count = (int)min_i64(BLOCK, w->packing->k - block * BLOCK);
        for (uint32_t left = chosen; left; left &= left - 1) {
            int row = __builtin_ctz(left);
            double part[STRIP] = {0};
            read_exactly(&rows[row].input, block, x);
            for (int col = 0; col < count; col++)
                for (int i = 0; i < STRIP; i++)
                    part[i] += weights[col][i] * x[col];
            for (int i = 0; i < STRIP; i++)
                sums[row][i] = part[i] + (block ? sums[row][i] : 0);
        }
    }
}

/* Underflow costs a term at most 2^-126 times a difference of 16-bit codes and either its element
 * of X or the gain, so a sum above `sound` loses under 2^-20 of itself. Where every term but zeros
 * is above it, so is the sum of their magnitudes, and even a sum of 0 is right. No sum is trusted
 * if K is so long that the chunks' roundings could pass 2^-12. */
INLINE float least_sound_sum(int64_t k, magnitudes x, const strip_rows *weights) {
    if (!(x.largest > 0))
        return x.largest;
    float sound = k > 3 << 17 ? INFINITY : 0x1p-90F * (float)k * (x.largest + weights->gain);
    return x.least * weights->least > sound ? 0 : sound;
}

/* A row of zeros cannot underflow. */
INLINE bool is_in_doubt(uint32_t nonzero, float least, const float sums[STRIP]) {
    vint doubt = {0};
    UNROLLED (int i = 0; i < STRIP; i += LANES) {
        vint bits = (vint)load(sums + i) & INT32_MAX;
        vint counts = (vint)(nonzero >> i >> lane_numbers() & 1);
        doubt |= ((bits < magnitude_bits(least)) & counts) | (bits >= INFINITY_BITS);
    }
    return any_bits(doubt) && !isnan(least);
}

/* Leaves the values past `count` as they were. */
INLINE void load_strip(const uint8_t *from, nib_format type, float values[STRIP], int count) {
    if (count == STRIP)
        load_block(from, 0, type, values);
    else if (count == PANEL)
        UNROLLED (int i = 0; i < PANEL; i += LANES)
            store(values + i, load_floats(from, i, type));
    else
        for (int i = 0; i < count; i++)
            values[i] = float_load(from, i, type);
}

INLINE void store_floats(uint8_t *to, nib_format type, const float values[STRIP], int count) {
    uint8_t bytes[4 * STRIP];
    if (type == NIB_F32)
        memcpy(bytes, values, sizeof bytes);
    else if (type == NIB_F16)
        UNROLLED (int i = 0; i < STRIP; i += LANES)
            store_f16(bytes + 2 * i, (vfloat)load(values + i));
    else
        for (int i = 0; i < STRIP; i++)
            float_store(bytes, i, NIB_BF16, values[i]);
    size_t size = (size_t)count * (type == NIB_F32 ? 4 : 2);
    if (size == sizeof bytes) /* a constant size is copied in line */
        memcpy(to, bytes, sizeof bytes);
    else if (size == LINE)
        memcpy(to, bytes, LINE);
    else
        memcpy(to, bytes, size);
}

/* In place. A gated activation leaves PANEL values. */
INLINE void activate_strip(const activation_params *activation, nib_halves halves,
                           float values[STRIP]) {
    if (halves == NIB_HALVES_INTERLEAVED) {
        float split[STRIP];
        for (int i = 0; i < PANEL; i++) {
            split[i] = values[2 * i];
            split[PANEL + i] = values[2 * i + 1];
        }
        memcpy(values, split, sizeof split);
    }
    activate(activation, values, values + PANEL, halves ? PANEL : STRIP);
}

/* From the pre-activation values on. */
INLINE void write_row(const strip_epilogue *epilogue, nib_halves halves, const output_row *row,
                      int64_t offset, float values[STRIP]) {
    const epilogue_params *params = epilogue->params;
    if (params->activation.kind)
        activate_strip(&params->activation, halves, values);
    for (int i = 0; i < STRIP; i++)
        values[i] *= row->router_weight;
    if (params->residual) {
        float residual[STRIP] = {0};
        load_strip(params->residual + row->y_row * params->residual_stride + offset,
                   epilogue->out_type, residual, epilogue->columns);
        for (int i = 0; i < STRIP; i++)
            values[i] += residual[i];
    }
    store_floats(params->y + row->y_row * params->y_stride + offset, epilogue->out_type, values,
                 epilogue->columns);
}

/* Every row of Y is a miss in the caches. */
enum { ROWS_AHEAD = 8, ROWS_REDONE = 32 };

INLINE void prefetch_row(const epilogue_params *params, int64_t y_row, int64_t offset) {
    UNROLLED (int i = 0; i < 2; i++, offset += LINE) {
        __builtin_prefetch(params->y + y_row * params->y_stride + offset, 1);
        if (params->residual)
            __builtin_prefetch(params->residual + y_row * params->residual_stride + offset);
    }
}

static TARGET void finish(const weight_strip *w, const strip_epilogue *epilogue,
                          const output_row *rows, int count, float (*sums)[STRIP]) {
    double unit = unit_of(w->packing->form.format);
    double scales[STRIP], bias[STRIP], wide[ROWS_REDONE][STRIP];
    for (int i = 0; i < STRIP; i++) {
        scales[i] = unit * epilogue->rows->scales[i];
        bias[i] = epilogue->bias[i];
    }
    int64_t offset = epilogue->first_col * (epilogue->out_type == NIB_F32 ? 4 : 2);
    for (; count > 0; count -= ROWS_REDONE, rows += ROWS_REDONE, sums += ROWS_REDONE) {
        int together = (int)min_i64(count, ROWS_REDONE);
        uint32_t doubtful = 0;
        for (int row = 0; row < together; row++) {
            float least = least_sound_sum(w->packing->k, rows[row].sizes, epilogue->rows);
            doubtful |= (uint32_t)is_in_doubt(epilogue->rows->nonzero, least, sums[row]) << row;
            for (int i = 0; i < STRIP; i++)
                wide[row][i] = sums[row][i];
        }
        if (doubtful)
            sum_in_doubles(w, rows, doubtful, wide);
        for (int row = 0; row < together; row++) {
            if (row + ROWS_AHEAD < count)
                prefetch_row(epilogue->params, rows[row + ROWS_AHEAD].y_row, offset);
            float values[STRIP];
            for (int i = 0; i < STRIP; i++)
                values[i] = (float)(rows[row].scale * scales[i] * wide[row][i] + bias[i]);
            write_row(epilogue, w->packing->halves, &rows[row], offset, values);
        }
    }
}

static TARGET void sum_rows(const weighted_row *rows, int count, nib_format type, int64_t cols,
                            uint8_t *to) {
    for (int64_t col = 0; col < cols; col += STRIP) {
        int width = (int)min_i64(STRIP, cols - col);
        int64_t offset = col * (type == NIB_F32 ? 4 : 2);
        float sums[STRIP] = {0}, values[STRIP] = {0};
        for (const weighted_row *row = rows; row < rows + count; row++) {
            load_strip(row->values + offset, type, values, width);
            for (int i = 0; i < STRIP; i++)
                sums[i] = fmaf(row->weight, values[i], sums[i]);
        }
        store_floats(to + offset, type, sums, width);
    }
}

#endif
