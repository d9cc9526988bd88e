/* Activations: quantising to Q8_1, and converting any standard form to input blocks. */
#ifndef NIB_SIMD_INPUT_H
#define NIB_SIMD_INPUT_H

#include "cpu/simd/vector.h"

#include <float.h>

/* The bits of magnitudes are ordered as their values are, with NaN above Inf. */
INLINE int32_t magnitude_bits(float value) { return (int32_t)(float_bits(value) & INT32_MAX); }

INLINE int32_t largest_bits(const float values[BLOCK]) {
    int32_t largest = 0;
    for (int i = 0; i < BLOCK; i++)
        largest = magnitude_bits(values[i]) > largest ? magnitude_bits(values[i]) : largest;
    return largest;
}

/* Less 1, which puts zeros above every other value. */
INLINE uint32_t least_bits(const float values[BLOCK], uint32_t least) {
    for (int i = 0; i < BLOCK; i++)
        least = magnitude_bits(values[i]) - 1U < least ? magnitude_bits(values[i]) - 1U : least;
    return least;
}

INLINE void load_block(const uint8_t *array, int64_t block, nib_format type, float *values) {
    UNROLLED (int i = 0; i < BLOCK; i += LANES)
        store(values + i, load_floats(array, block * BLOCK + i, type));
}

static TARGET void quantize_q8_1(const void *from, nib_format type, int64_t blocks, uint8_t *to) {
    for (int64_t block = 0; block < blocks; block++, to += Q8_1_BYTES) {
        float values[BLOCK];
        load_block(from, block, type, values);
        int32_t largest = largest_bits(values), sum = 0;
        float d = largest < INFINITY_BITS ? bits_float(largest) / 127 : NAN, inverse = 1 / d;
        int8_t elements[BLOCK] = {0};
        /* Adding the float below one half, and truncating, rounds ties away from zero. */
        for (int i = 0; i < BLOCK && d >= FLT_MIN; i++) {
            int32_t element = (int32_t)(values[i] * inverse + copysignf(0x1.FFFFFEp-2F, values[i]));
            elements[i] = (int8_t)element;
            sum += element;
        }
        float_store(to, 0, NIB_F16, d);
        float_store(to, 1, NIB_F16, (float)sum * d);
        memcpy(to + 4, elements, BLOCK);
    }
}

/* The order lies in packed memory, which a caller can overwrite. */
static inline int64_t ordered_column(const input_row *from, int64_t col) {
    return min_i64((uint32_t)from->order[col], from->x->cols - 1);
}

/* The exact values that meet a block of the weights, with zeros past the last column. */
static inline void read_exactly(const input_row *from, int64_t block, double values[BLOCK]) {
    int64_t col = block * BLOCK;
    int count = (int)min_i64(BLOCK, from->x->cols - col);
    memset(values + count, 0, (BLOCK - count) * sizeof *values);
    if (!from->order)
        matrix_read(from->x, from->row, col, count, values);
    for (int i = 0; from->order && i < count; i++)
        matrix_read(from->x, from->row, ordered_column(from, col + i), 1, &values[i]);
}

/* Both return the bits of a bound on the block's magnitudes. */
INLINE int32_t convert_integers(const cpu_packing *p, const uint8_t *from, input_block *to) {
    int32_t sums[2] = {0, 0};
    for (int half = 0; half < 2; half++)
        for (int i = 0; i < BLOCK / 2; i++)
            sums[half] += (int8_t)from[4 + half * BLOCK / 2 + i];
    int32_t first = p->form.parts == 1 ? sums[0] + sums[1] : sums[0];
    to->scale = float_load(from, 0, NIB_F16);
    to->sum = to->scale * (float)first;
    to->start = p->form.has_offsets ? (-first & 0xFFFF) - sums[1] * 0x10000 : -p->form.zero * first;
    if (p->form.parts == 1)
        to->common_start = -COMMON_ZERO * first;
    else if (p->form.has_offsets)
        to->second_sum = to->scale * (float)sums[1];
    else
        to->second_start = -p->form.zero * sums[1];
    memcpy(to->words, from + 4, BLOCK);
    return magnitude_bits(128 * to->scale);
}

/* Nothing underflows to 0, so that a row of zeros is known as one. */
INLINE void read_floats(const input_row *from, int64_t block, float values[BLOCK]) {
    nib_format type = from->x->encoding.format;
    const uint8_t *data = matrix_row(from->x, from->row);
    if (!format_is_float(type) || (block + 1) * BLOCK > from->x->cols) {
        double exact[BLOCK];
        read_exactly(from, block, exact);
        for (int i = 0; i < BLOCK; i++)
            values[i] = exact[i] != 0 && fabs(exact[i]) < FLT_MIN ? FLT_MIN : (float)exact[i];
    } else if (from->order) {
        for (int i = 0; i < BLOCK; i++)
            values[i] = float_load(data, ordered_column(from, block * BLOCK + i), type);
    } else {
        load_block(data, block, type, values);
    }
}

/* Of half a block, which it overwrites. */
INLINE float half_sum(float *values) {
    UNROLLED (int width = BLOCK / 4; width; width /= 2)
        for (int i = 0; i < width; i++)
            values[i] += values[width + i];
    return values[0];
}

INLINE int32_t convert_floats(const cpu_packing *p, cpu_route route, const input_row *from,
                              int64_t block, input_block *to, uint32_t *least) {
    float values[BLOCK];
    read_floats(from, block, values);
    int32_t largest = largest_bits(values);
    *least = least_bits(values, *least);
    if (route == ROUTE_F32) {
        memcpy(to->words, values, sizeof values);
    } else {
        UNROLLED (int pair = 0; pair < BLOCK / 2; pair++) {
            const float *first = &values[pair / 2 * 4 + pair % 2];
            to->words[pair] =
                (int32_t)(float_bits(first[0]) >> 16 | (float_bits(first[2]) & 0xFFFF0000));
        }
    }
    if (p->form.has_offsets) {
        float second = half_sum(values + BLOCK / 2);
        to->sum = half_sum(values) + (p->form.parts == 1 ? second : 0);
        to->second_sum = second;
    }
    return largest;
}

static TARGET magnitudes convert(const cpu_packing *p, cpu_route route, const input_row *from,
                                 uint8_t *to, int64_t stride) {
    int32_t largest = 0;
    uint32_t least = float_bits(route == ROUTE_INT8 ? 0x1p-24F : FLT_MAX); /* the least F16 scale */
    const uint8_t *data = matrix_row(from->x, from->row);
    for (int64_t block = 0; block < p->blocks; to += stride)
        for (int b = 0; b < chunk_blocks(route) && block < p->blocks; b++, block++) {
            input_block *input = (input_block *)(to + b * input_block_bytes(route));
            int32_t bound = route == ROUTE_INT8
                                ? convert_integers(p, data + block * Q8_1_BYTES, input)
                                : convert_floats(p, route, from, block, input, &least);
            largest = bound > largest ? bound : largest;
        }
    return (magnitudes){bits_float(least), bits_float(largest)};
}

#endif
