/* From a strip's sums to a row of Y. */
#ifndef NIB_SIMD_EPILOGUE_H
#define NIB_SIMD_EPILOGUE_H

#include "cpu/simd/activation.h"
#include "cpu/simd/decode.h"
#include "cpu/simd/input.h"

/* A double holds any element times any block scale, and the product of any two. */
OUTLINE void sum_in_doubles(const weight_strip *w, const input_row *input, double sums[STRIP]) {
    const cpu_packing *p = w->packing;
    const kernel_shape shape = {ROUTE_F32, p->form};
    memset(sums, 0, STRIP * sizeof *sums);
    for (int64_t block = 0; block < p->blocks; block++) {
        decoded_chunk chunk;
        double x[BLOCK];
        decode_chunk(w, ROUTE_F32, block, 1, (prefetcher){w->panels[0]}, &chunk);
        read_exactly(input, block, x);
        int count = (int)min_i64(BLOCK, p->k - block * BLOCK);
        for (int vector = 0; vector < STRIP_VECTORS; vector++) {
            for (int col = 0; col < count; col++) {
                const vbits *part = decoded_at(&chunk, shape, vector, 0) +
                                    col / part_words(shape) * part_vectors(shape);
                part_scales decoded = decoded_scales(shape, part);
                float elements[LANES], scales[LANES], offsets[LANES];
                store(elements, (vfloat)part[scale_vectors(shape) + col % part_words(shape)]);
                store(scales, decoded.scale);
                store(offsets, decoded.offset);
                VECTORISED (int i = 0; i < LANES; i++)
                    sums[vector * LANES + i] +=
                        ((double)elements[i] * scales[i] + offsets[i]) * x[col];
            }
        }
    }
}

/* Underflow costs a term at most 2^-126 times a difference of 16-bit codes and either its element
 * of X or the gain, so a sum above the result loses under 2^-20 of itself. No sum is trusted if K
 * is so long that the chunks' roundings could pass 2^-12. */
INLINE float least_sound_sum(int64_t k, float largest_x, float gain) {
    if (!(largest_x > 0))
        return largest_x;
    return k > 3 << 17 ? INFINITY : 0x1p-90F * (float)k * (largest_x + gain);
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

/* Every row of Y is a miss in the caches. */
enum { ROWS_AHEAD = 8 };

static TARGET void finish(const weight_strip *w, const strip_epilogue *epilogue,
                          const output_row *rows, int count, float (*sums)[STRIP]) {
    double unit = FORMATS[w->packing->form.format].element == ELEMENT_E2M1 ? 0.5 : 1;
    double scales[STRIP], bias[STRIP];
    for (int i = 0; i < STRIP; i++) {
        scales[i] = unit * epilogue->rows->scales[i];
        bias[i] = epilogue->bias[i];
    }
    const epilogue_params *params = epilogue->params;
    int64_t offset = epilogue->first_col * (epilogue->out_type == NIB_F32 ? 4 : 2);
    for (const output_row *row = rows; row < rows + count; row++, sums++) {
        if (row + ROWS_AHEAD < rows + count)
            UNROLLED (int i = 0; i < 2; i++) {
                int64_t ahead = row[ROWS_AHEAD].y_row, at = offset + i * LINE;
                __builtin_prefetch(params->y + ahead * params->y_stride + at, 1);
                if (params->residual)
                    __builtin_prefetch(params->residual + ahead * params->residual_stride + at);
            }
        double wide[STRIP];
        for (int i = 0; i < STRIP; i++)
            wide[i] = (*sums)[i];
        float least = least_sound_sum(w->packing->k, row->largest, epilogue->rows->gain);
        if (is_in_doubt(epilogue->rows->nonzero, least, *sums))
            sum_in_doubles(w, &row->input, wide);
        float values[STRIP];
        for (int i = 0; i < STRIP; i++)
            values[i] = (float)(row->scale * scales[i] * wide[i] + bias[i]);
        if (params->activation.kind)
            activate_strip(&params->activation, w->packing->halves, values);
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
