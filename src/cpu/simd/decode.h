/* Packed weights to vectors, with a row of the weights in each lane. */
#ifndef NIB_SIMD_DECODE_H
#define NIB_SIMD_DECODE_H

#include "cpu/simd/vector.h"

/* Each kind of code with each scaling that some format gives it. */
#define FOR_SHAPES(X)                                                                              \
    X(CODES_2, SCALE_PER_BLOCK)                                                                    \
    X(CODES_2, SCALE_AND_OFFSET)                                                                   \
    X(CODES_3, SCALE_PER_BLOCK)                                                                    \
    X(CODES_3, SCALE_AND_OFFSET)                                                                   \
    X(CODES_4, SCALE_PER_BLOCK)                                                                    \
    X(CODES_4, SCALE_AND_OFFSET)                                                                   \
    X(CODES_5, SCALE_PER_BLOCK)                                                                    \
    X(CODES_5, SCALE_AND_OFFSET)                                                                   \
    X(CODES_6, SCALE_PER_HALF)                                                                     \
    X(CODES_8, SCALE_PER_BLOCK)                                                                    \
    X(CODES_8, SCALE_AND_OFFSET)                                                                   \
    X(CODES_E2M1, SCALE_PER_BLOCK)                                                                 \
    X(CODES_E2M1, SCALE_PER_HALF)                                                                  \
    X(CODES_IQ4, SCALE_PER_BLOCK)                                                                  \
    X(CODES_E4M3, SCALE_PER_BLOCK)                                                                 \
    X(CODES_BF16, SCALE_PER_BLOCK)                                                                 \
    X(CODES_F16, SCALE_PER_BLOCK)

#define SHAPE(codes, scaling) (4 * (int)(codes) + (int)(scaling))

/* What a kernel is compiled for. */
typedef struct kernel_shape {
    cpu_route route;
    code_kind codes;
    scaling_kind scaling;
} kernel_shape;

/* Whether every code is below 32, after any table. */
INLINE bool has_small_codes(code_kind codes) { return codes <= CODES_5 || codes == CODES_E2M1; }

typedef struct block_scales {
    vfloat scale;
    vfloat other; /* the second half's scale, or the offset */
    vint zero;    /* with an offset */
} block_scales;

/* One vector's share of a strip. */
typedef struct panel_lanes {
    const uint8_t *panel;
    int lane;
} panel_lanes;

INLINE panel_lanes lanes_of(const weight_strip *w, int vector) {
    return (panel_lanes){w->panels[vector * LANES / PANEL], vector * LANES % PANEL};
}

/* Read as normal, a subnormal code gives half of its value plus 2^-7. */
INLINE vfloat decode_e4m3(vint codes) {
    vint magnitude = codes & 0x7F;
    vfloat normal = (vfloat)((magnitude << 20) + (120 << 23));
    vfloat value = lesser(normal, multiply_add(normal, splat(2), splat(-0x1p-6F)));
    return (vfloat)((vbits)value | (vbits)(codes & 0x80) << 24 | (vbits)(magnitude == E4M3_NAN));
}

INLINE vfloat decode_e8m0(vint codes) {
    return (vfloat)((vint)greater((vfloat)(codes << 23), splat(0x1p-127F)) | (codes == E8M0_NAN));
}

/* The zero is the code whose value is nearest 0. Neither part of a value is then much larger than
 * the value itself, so that the parts can be summed apart with no cancellation between them. */
INLINE vfloat nearest_code(vfloat code, code_kind codes) {
    return lesser(greater(code, splat(0)), splat((float)((1 << code_bits(codes)) - 1)));
}

INLINE block_scales read_k_scales(const uint8_t *header, int lane, int j, code_kind codes) {
    const uint8_t *bytes = header + 4 * PANEL + lane + j % 4 * PANEL;
    vint scale = load_u8(bytes), minimum = load_u8(bytes + 4 * PANEL);
    if (j < 4) {
        scale &= 63;
        minimum &= 63;
    } else {
        vint low = load_u8(bytes + 8 * PANEL);
        scale = (scale >> 2 & 48) | (low & 15);
        minimum = (minimum >> 2 & 48) | low >> 4;
    }
    vfloat step = load_f16(header + 2 * lane) * to_float(scale);
    vfloat drop = load_f16(header + 2 * (PANEL + lane)) * to_float(minimum);
    vint zero = truncated(nearest_code(drop / step + 0.5F, codes));
    return (block_scales){step, multiply_add(step, to_float(zero), -drop), zero};
}

INLINE vfloat signed_byte(const uint8_t *at) {
    return to_float((vint)((vbits)load_u8(at) << 24) >> 24);
}

INLINE block_scales read_scales(const cpu_packing *p, kernel_shape shape, panel_lanes w,
                                int64_t block) {
    const uint8_t *header =
        w.panel + p->headers_offset + (block >> p->header_shift) * p->header_bytes;
    const uint8_t *bytes = header + 2 * PANEL + w.lane;
    int j = (int)(block & 7);
    if (shape.codes == CODES_6) {
        vfloat d = load_f16(header + 2 * w.lane);
        return (block_scales){d * signed_byte(bytes + 2 * j * PANEL),
                              d * signed_byte(bytes + (2 * j + 1) * PANEL)};
    }
    if (shape.scaling == SCALE_PER_HALF)
        return (block_scales){decode_e4m3(load_u8(header + w.lane)),
                              decode_e4m3(load_u8(header + PANEL + w.lane))};
    if (shape.codes == CODES_E2M1 || (shape.codes == CODES_E4M3 && p->header == HEADER_E8M0))
        return (block_scales){decode_e8m0(load_u8(header + w.lane))};
    if (shape.codes == CODES_E4M3 && p->header == HEADER_SHARED)
        return (block_scales){splat(float_load(header, 0, p->scale_type))};
    if (shape.scaling == SCALE_AND_OFFSET && p->header == HEADER_K)
        return read_k_scales(header, w.lane, j, shape.codes);

    block_scales s = {p->header ? load_floats(header, w.lane, p->scale_type) : splat(1)};
    if (shape.codes == CODES_IQ4 && p->header == HEADER_IQ4_XS) {
        vint high = load_u8(bytes + j / 4 * PANEL) >> 2 * (j % 4) & 3;
        vint low = load_u8(bytes + (2 + j / 2) * PANEL) >> 4 * (j % 2) & 15;
        s.scale *= to_float((high << 4 | low) - 32);
    }
    if (shape.scaling == SCALE_AND_OFFSET) {
        vint stored = load_u16(header + PANEL * p->scale_width + 2 * w.lane);
        vfloat point = to_float((stored ^ 0x8000) - (shape.codes == CODES_8 ? 0x7F80 : 0x8000));
        vfloat zero = nearest_code(point, shape.codes);
        s.other = s.scale * (zero - point);
        s.zero = truncated(zero);
    }
    return s;
}

/* A vector's view of a block of codes. */
typedef struct block_codes {
    const uint8_t *lines;
    vfloat zero;
} block_codes;

INLINE block_codes codes_at(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t block,
                            const block_scales *scales) {
    int bits = code_bits(shape.codes);
    return (block_codes){
        w.panel + block * bits * LINE + w.lane * (bits == 16 ? 2 : 4),
        to_float(shape.scaling == SCALE_AND_OFFSET ? scales->zero : splat_int(p->zero))};
}

/* Not yet masked. */
INLINE vbits shifted_plane(const uint8_t *lines, int width, unsigned quad, unsigned more) {
    return load(lines + quad * width / 8 * LINE) >> (quad * width % 8 + more);
}

INLINE vbits read_plane(const uint8_t *lines, int width, unsigned quad) {
    return shifted_plane(lines, width, quad, 0) & 0x01010101U * ((1U << width) - 1);
}

static const uint8_t e2m1_plus_zero[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
static const uint8_t iq4_plus_zero[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                          129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t identity[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE const uint8_t *table_of(code_kind codes) {
    return codes == CODES_E2M1 ? e2m1_plus_zero : codes == CODES_IQ4 ? iq4_plus_zero : identity;
}

/* Four unsigned bytes to a lane. */
INLINE vbits read_quad(code_kind codes, const uint8_t *lines, unsigned quad) {
    int bits = code_bits(codes), low = low_plane_bits(bits);
    vbits bytes = read_plane(lines, low, quad);
    if (bits > low)
        bytes |= read_plane(lines + low * LINE, bits - low, quad) << low;
    return table_of(codes) == identity ? bytes : look_up_bytes(table_of(codes), bytes);
}

/* code - zero, which BF16 holds exactly unless the code is F16. */
INLINE vfloat read_element(kernel_shape shape, block_codes block, unsigned col) {
    code_kind codes = shape.codes;
    if (code_bits(codes) == 16)
        return load_floats(block.lines, col * PANEL, codes == CODES_F16 ? NIB_F16 : NIB_BF16);
    if (LANES == 16 && code_bits(codes) == 4) {
        vfloat table = to_float(load_u8(table_of(codes)));
        vbits indices = shifted_plane(block.lines, 4, col / 4, col % 4 * 8);
        return shape.scaling == SCALE_AND_OFFSET ? look_up_floats(table, indices) - block.zero
                                                 : look_up_floats(table - block.zero, indices);
    }
    vint code = (vint)(read_quad(codes, block.lines, col / 4) >> col % 4 * 8 & 255);
    return codes == CODES_E4M3 ? decode_e4m3(code) : to_float(code) - block.zero;
}

/* What meets word `index` of a block of X. */
INLINE vbits read_word(kernel_shape shape, block_codes block, unsigned index) {
    if (shape.route == ROUTE_INT8)
        return read_quad(shape.codes, block.lines, index);
    if (shape.route == ROUTE_F32)
        return (vbits)read_element(shape, block, index);
    return (vbits)read_element(shape, block, 2 * index) >> 16 |
           ((vbits)read_element(shape, block, 2 * index + 1) & 0xFFFF0000);
}

/* ---- A chunk, decoded for the first-level cache ---- */

typedef struct decoded_block {
    block_scales scales;
    vbits words[];
} decoded_block;

/* It lies as [vector][block]. The int8 route needs the most room. */
typedef struct decoded_chunk {
    vbits vectors[STRIP_VECTORS * 16 * (3 + 8)];
} decoded_chunk;

INLINE decoded_block *decoded_at(const decoded_chunk *chunk, cpu_route route, int vector,
                                 int block) {
    int index = vector * chunk_blocks(route) + block;
    return (decoded_block *)&chunk->vectors[index * (3 + block_words(route))];
}

INLINE void decode_shape(kernel_shape shape, const weight_strip *w, int64_t first, int blocks,
                         decoded_chunk *chunk) {
    const cpu_packing p = *w->packing;
    ROLLED(int vector = 0; vector < STRIP_VECTORS; vector++) {
        panel_lanes lanes = lanes_of(w, vector);
        for (int b = 0; b < blocks; b++) {
            decoded_block *to = decoded_at(chunk, shape.route, vector, b);
            block_scales scales = read_scales(&p, shape, lanes, first + b);
            block_codes codes = codes_at(&p, shape, lanes, first + b, &scales);
            to->scales.scale = scales.scale;
            if (shape.scaling != SCALE_PER_BLOCK)
                to->scales = scales;
            ROLLED(int run = 0; run < block_words(shape.route) / UNROLLED_WORDS; run++)
            UNROLLED(int i = 0; i < UNROLLED_WORDS; i++)
            to->words[run * UNROLLED_WORDS + i] = read_word(shape, codes, run * UNROLLED_WORDS + i);
        }
    }
}

OUTLINE void decode_chunk(const weight_strip *w, cpu_route route, int64_t first, int blocks,
                          decoded_chunk *chunk) {
    switch (SHAPE(w->packing->codes, w->packing->scaling)) {
#define CASE(codes, scaling)                                                                       \
    case SHAPE(codes, scaling):                                                                    \
        if (HAS_INT8 && (codes) < CODES_E4M3 && route == ROUTE_INT8)                               \
            decode_shape((kernel_shape){ROUTE_INT8, codes, scaling}, w, first, blocks, chunk);     \
        else if (HAS_BF16 && (codes) != CODES_F16 && route == ROUTE_BF16)                          \
            decode_shape((kernel_shape){ROUTE_BF16, codes, scaling}, w, first, blocks, chunk);     \
        else                                                                                       \
            decode_shape((kernel_shape){ROUTE_F32, codes, scaling}, w, first, blocks, chunk);      \
        break;
        FOR_SHAPES(CASE)
#undef CASE
    default:
        __builtin_unreachable();
    }
}

#endif
