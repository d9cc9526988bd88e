/* From a strip's sums to a row of Y. */
#ifndef NIB_SIMD_EPILOGUE_H
#define NIB_SIMD_EPILOGUE_H

#include "cpu/simd/decode.h"
#include "cpu/simd/input.h"

/* A double holds any element times any block scale, and the product of any two. */
OUTLINE void sum_in_doubles(const weight_strip *w, const input_row *input, double sums[STRIP]) {
    const cpu_packing *p = w->packing;
    memset(sums, 0, STRIP * sizeof *sums);
    for (int64_t block = 0; block < p->blocks; block++) {
        decoded_chunk chunk;
        double x[BLOCK];
        decode_chunk(w, ROUTE_F32, block, 1, &chunk);
        read_exactly(input, block, x);
        int count = (int)min_i64(BLOCK, p->k - block * BLOCK);
        for (int vector = 0; vector < STRIP_VECTORS; vector++) {
            const decoded_block *decoded = decoded_at(&chunk, ROUTE_F32, vector, 0);
            for (int col = 0; col < count; col++) {
                bool second = p->scaling == SCALE_PER_HALF && col >= BLOCK / 2;
                float elements[LANES], scales[LANES], offsets[LANES];
                store(elements, (vfloat)decoded->words[col]);
                store(scales, second ? decoded->scales.other : decoded->scales.scale);
                store(offsets, p->scaling == SCALE_AND_OFFSET ? decoded->scales.other : splat(0));
                VECTORISED(int i = 0; i < LANES; i++)
                sums[vector * LANES + i] += ((double)elements[i] * scales[i] + offsets[i]) * x[col];
            }
        }
    }
}

INLINE bool is_in_doubt(const strip_epilogue *epilogue, float least, const float sums[STRIP]) {
    int32_t doubt = 0;
    for (int i = 0; i < STRIP; i++) {
        int32_t bits = magnitude_bits(sums[i]);
        doubt |= ((bits < magnitude_bits(least)) | (bits >= INFINITY_BITS)) & epilogue->in_use[i];
    }
    return doubt && !isnan(least);
}

INLINE void store_floats(uint8_t *to, nib_format type, const float values[STRIP], int count) {
    uint8_t bytes[4 * STRIP];
    if (type == NIB_F32)
        memcpy(bytes, values, sizeof bytes);
    else if (type == NIB_F16)
        UNROLLED(int i = 0; i < STRIP; i += LANES)
    store_f16(bytes + 2 * i, (vfloat)load(values + i));
    else for (int i = 0; i < STRIP; i++) float_store(bytes, i, NIB_BF16, values[i]);
    size_t size = (size_t)count * (type == NIB_F32 ? 4 : 2);
    if (size == LINE)
        memcpy(to, bytes, LINE);
    else
        memcpy(to, bytes, size);
}

static TARGET void finish(const weight_strip *w, const strip_epilogue *epilogue,
                          const output_row *row, int64_t first_col, const float sums[STRIP]) {
    double wide[STRIP];
    for (int i = 0; i < STRIP; i++)
        wide[i] = sums[i];
    if (is_in_doubt(epilogue, row->least_sum, sums))
        sum_in_doubles(w, &row->input, wide);
    float values[STRIP];
    for (int i = 0; i < STRIP; i++)
        values[i] = (float)(row->scale * epilogue->scales[i] * wide[i] + epilogue->bias[i]);
    /* In place: no output lies after its own gate. */
    for (int i = 0; epilogue->activation && i < epilogue->columns; i++) {
        nib_halves halves = epilogue->halves;
        values[i] = cpu_activate(epilogue->activation, values[half_index(halves, PANEL, i, 0)],
                                 values[half_index(halves, PANEL, i, halves != 0)], NIB_F32);
    }
    for (int i = 0; i < STRIP; i++)
        values[i] *= row->router_weight;
    store_floats((uint8_t *)row->y + first_col * (epilogue->out_type == NIB_F32 ? 4 : 2),
                 epilogue->out_type, values, epilogue->columns);
}

#endif
