/* Steps that both main loops take. A part is one scale's products: an integer on the int8 route. */
#ifndef NIB_SIMD_PRODUCT_H
#define NIB_SIMD_PRODUCT_H

#include "cpu/simd/decode.h"

INLINE int words_of_step(kernel_shape shape) { return shape.route == ROUTE_INT8 ? DOT_WORDS : 1; }

/* On the int8 route, minus what the weights' zero adds to the part. */
INLINE vfloat part_start(kernel_shape shape, const part_scales *scales, const input_block *x,
                         int half) {
    if (shape.route != ROUTE_INT8)
        return splat(0);
    if (has_common_zero(shape))
        return (vfloat)splat_int(x->common_start);
    return (vfloat)(shape.form.has_offsets ? multiply_short(scales->zero << 16 * half, x->start)
                                           : splat_int(half ? x->second_start : x->start));
}

INLINE vfloat add_step(kernel_shape shape, vfloat part, const vbits *w, const int32_t *x) {
    if (shape.route == ROUTE_INT8)
        return (vfloat)dot_bytes((vint)part, w, x, shape.form.code_bits);
    return shape.route == ROUTE_BF16 ? dot_bf16(part, *w, *x)
                                     : multiply_add((vfloat)*w, (vfloat)splat_int(*x), part);
}

INLINE vfloat add_part(kernel_shape shape, vfloat sum, vfloat part, const part_scales *scales,
                       const input_block *x, int half) {
    vfloat scale = scales->scale;
    sum = shape.route == ROUTE_INT8 ? multiply_add(to_float((vint)part), scale * x->scale, sum)
                                    : multiply_add(part, scale, sum);
    return shape.form.has_offsets
               ? multiply_add(scales->offset, splat(half ? x->second_sum : x->sum), sum)
               : sum;
}

INLINE void add_to(float *at, vfloat sum) { store(at, (vfloat)load(at) + sum); }

/* ---- With 8 lanes, products of bytes are summed in 16 bits for as long as they fit ---- */

/* Whether decoded codes are below 16, so that a whole block's products fit. */
INLINE bool has_nibbles(nib_format format) {
    const format_info *row = &FORMATS[format];
    return row->bits <= 4 && row->element != ELEMENT_E2M1 && !row->gguf.codebook;
}

INLINE bool sums_in_shorts(kernel_shape shape) {
    return LANES == 8 && shape.route == ROUTE_INT8 && shape.form.code_bits < 8;
}

/* Of a part's words, how many are summed before they are widened. */
INLINE int run_of(kernel_shape shape, int code_bits) {
    return (int)min_i64(words_in_a_short(code_bits), part_words(shape));
}

typedef struct short_sum {
    vshort recent;
    vint total;
} short_sum;

/* Adds the products of word `index` of a part. They reach the total after each `run` words. */
INLINE void add_word(int run, int index, vbits w, vbits x, short_sum *sum) {
    vshort pairs = multiply_byte_pairs(w, x);
    sum->recent = (vshort)pinned((vbits)(index % run ? sum->recent + pairs : pairs));
    if ((index + 1) % run == 0)
        sum->total = (vint)pinned((vbits)(sum->total + multiply_short((vint)sum->recent, 0x10001)));
}

#endif
