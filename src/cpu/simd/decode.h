/* Packed weights to vectors, with a row of the weights in each lane. */
#ifndef NIB_SIMD_DECODE_H
#define NIB_SIMD_DECODE_H

#include "cpu/simd/vector.h"

/* Each kind of code with each scaling that some format gives it. */
#define FOR_SHAPES(X, ...)                                                                         \
    X(CODES_2, SCALE_PER_BLOCK, __VA_ARGS__)                                                       \
    X(CODES_2, SCALE_AND_OFFSET, __VA_ARGS__)                                                      \
    X(CODES_3, SCALE_PER_BLOCK, __VA_ARGS__)                                                       \
    X(CODES_3, SCALE_AND_OFFSET, __VA_ARGS__)                                                      \
    X(CODES_4, SCALE_PER_BLOCK, __VA_ARGS__)                                                       \
    X(CODES_4, SCALE_AND_OFFSET, __VA_ARGS__)                                                      \
    X(CODES_5, SCALE_PER_BLOCK, __VA_ARGS__)                                                       \
    X(CODES_5, SCALE_AND_OFFSET, __VA_ARGS__)                                                      \
    X(CODES_6, SCALE_PER_HALF, __VA_ARGS__)                                                        \
    X(CODES_8, SCALE_PER_BLOCK, __VA_ARGS__)                                                       \
    X(CODES_8, SCALE_AND_OFFSET, __VA_ARGS__)                                                      \
    X(CODES_E2M1, SCALE_PER_BLOCK, __VA_ARGS__)                                                    \
    X(CODES_E2M1, SCALE_PER_HALF, __VA_ARGS__)                                                     \
    X(CODES_IQ4, SCALE_PER_BLOCK, __VA_ARGS__)                                                     \
    X(CODES_E4M3, SCALE_PER_BLOCK, __VA_ARGS__)                                                    \
    X(CODES_BF16, SCALE_PER_BLOCK, __VA_ARGS__)                                                    \
    X(CODES_F16, SCALE_PER_BLOCK, __VA_ARGS__)

#define SHAPE(codes, scaling) (4 * (int)(codes) + (int)(scaling))

/* What a kernel is compiled for. */
typedef struct kernel_shape {
    cpu_route route;
    code_kind codes;
    scaling_kind scaling;
    bool for_tiles;
} kernel_shape;

/* Runs `work(shape, ...)`, compiled for the packing and the route. */
#define SWITCH_SHAPE(p, route, work, ...)                                                          \
    switch (SHAPE((p)->codes, (p)->scaling)) {                                                     \
        FOR_SHAPES(SHAPE_CASE, route, work, __VA_ARGS__)                                           \
    default:                                                                                       \
        __builtin_unreachable();                                                                   \
    }

#define SHAPE_CASE(codes, scaling, route, work, ...)                                               \
    case SHAPE(codes, scaling):                                                                    \
        if (HAS_INT8 && (codes) < CODES_E4M3 && (route) == ROUTE_INT8)                             \
            work((kernel_shape){ROUTE_INT8, codes, scaling}, __VA_ARGS__);                         \
        else if (HAS_BF16 && (codes) != CODES_F16 && (route) == ROUTE_BF16)                        \
            work((kernel_shape){ROUTE_BF16, codes, scaling}, __VA_ARGS__);                         \
        else                                                                                       \
            work((kernel_shape){ROUTE_F32, codes, scaling}, __VA_ARGS__);                          \
        break;

/* Whether every code is below 32, after any table. */
INLINE bool has_small_codes(code_kind codes) { return codes <= CODES_5 || codes == CODES_E2M1; }

/* Whether decoding gives all lanes one zero, which saves each row of a tile a multiplication. */
INLINE bool has_common_zero(kernel_shape shape) {
    return shape.for_tiles && HAS_VNNI && shape.scaling == SCALE_AND_OFFSET &&
           has_small_codes(shape.codes);
}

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
    const uint8_t *header = w.panel + (block >> p->header_shift) * p->header_bytes;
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
    vint zero;
} block_codes;

INLINE block_codes codes_at(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t block,
                            const block_scales *scales) {
    const uint8_t *lines = w.panel + p->codes_offset + block * code_bits(shape.codes) * LINE;
    return (block_codes){lines + w.lane * (shape.codes == CODES_F16 ? 2 : 4),
                         shape.scaling == SCALE_AND_OFFSET ? scales->zero : splat_int(p->zero)};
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

/* Each lane's own zero is moved to `common`, which no code reaches. */
INLINE vbits read_levelled_quad(code_kind codes, block_codes block, unsigned quad, int common) {
    vbits moves = (vbits)(common - block.zero);
    moves |= moves << 8;
    return read_quad(codes, block.lines, quad) + (moves | moves << 16);
}

/* code - zero, which BF16 holds exactly unless the code is F16. */
INLINE vfloat read_element(kernel_shape shape, block_codes block, unsigned col) {
    code_kind codes = shape.codes;
    vfloat zero = to_float(block.zero);
    if (codes == CODES_F16)
        return load_f16(block.lines + 2 * col * PANEL);
    if (codes == CODES_BF16) {
        vbits pair = load(block.lines + pair_of(col) * LINE);
        return (vfloat)(half_of(col) ? pair & 0xFFFF0000 : pair << 16);
    }
    if (LANES == 16 && code_bits(codes) == 4) {
        vfloat table = to_float(load_u8(table_of(codes)));
        vbits indices = shifted_plane(block.lines, 4, col / 4, col % 4 * 8);
        return shape.scaling == SCALE_AND_OFFSET ? look_up_floats(table, indices) - zero
                                                 : look_up_floats(table - zero, indices);
    }
    vint code = (vint)(read_quad(codes, block.lines, col / 4) >> col % 4 * 8 & 255);
    return codes == CODES_E4M3 ? decode_e4m3(code) : to_float(code) - zero;
}

/* Of values that BF16 holds. */
INLINE vbits make_pair(vfloat low, vfloat high) {
    return (vbits)low >> 16 | ((vbits)high & 0xFFFF0000);
}

/* In BF16, the 32 codes from `first`, less `zero`. Those past the last code begin again. */
INLINE vbits pair_table(code_kind codes, int bits, unsigned first, vint zero) {
    vfloat values[2];
    UNROLLED (unsigned half = 0; half < 2; half++) {
        vbits code = (2 * lane_numbers() + first + half) & ((1U << bits) - 1);
        if (table_of(codes) != identity)
            code = look_up_bytes(table_of(codes), code) & 255;
        values[half] = to_float((vint)code - zero);
    }
    return make_pair(values[0], values[1]);
}

INLINE vbits read_pair(kernel_shape shape, block_codes block, unsigned pair) {
    int bits = code_bits(shape.codes);
    unsigned quad = pair / 2, odd = pair % 2;
    if (shape.codes == CODES_BF16)
        return load(block.lines + pair * LINE);
    if (bits > 6)
        return make_pair(read_element(shape, block, 4 * quad + odd),
                         read_element(shape, block, 4 * quad + odd + 2));
    vint zero = block.zero;
    vbits indices;
    if (shape.scaling == SCALE_AND_OFFSET) {
        zero = splat_int(1 << bits);
        indices = read_levelled_quad(shape.codes, block, quad, 1 << bits++) >> 8 * odd;
    } else {
        indices = bits == low_plane_bits(bits)
                      ? shifted_plane(block.lines, bits, quad, 8 * odd)
                      : read_quad(shape.codes, block.lines, quad) >> 8 * odd;
    }
    vbits table = pair_table(shape.codes, bits, 0, zero);
    return bits < 6
               ? look_up_halves(table, indices)
               : look_up_halves_in_two(table, pair_table(shape.codes, bits, 32, zero), indices);
}

/* What meets word `index` of a block of X. */
INLINE vbits read_word(kernel_shape shape, block_codes block, unsigned index) {
    if (shape.route == ROUTE_INT8)
        return has_common_zero(shape) ? read_levelled_quad(shape.codes, block, index, COMMON_ZERO)
                                      : read_quad(shape.codes, block.lines, index);
    return shape.route == ROUTE_BF16 ? read_pair(shape, block, index)
                                     : (vbits)read_element(shape, block, index);
}

/* Code for the F32 route would be too long without a loop. */
INLINE int unrolled_words(cpu_route route) { return route == ROUTE_F32 ? 8 : block_words(route); }

/* ---- A chunk, decoded for the first-level cache ---- */

typedef struct decoded_block {
    block_scales scales;
    vbits words[];
} decoded_block;

/* It lies as [vector][block]. The int8 route needs the most room. */
typedef struct decoded_chunk {
    vbits vectors[STRIP_VECTORS * MAX_CHUNK_BLOCKS * (3 + 8)];
} decoded_chunk;

INLINE decoded_block *decoded_at(const decoded_chunk *chunk, cpu_route route, int vector,
                                 int block) {
    int index = vector * chunk_blocks(route) + block;
    return (decoded_block *)&chunk->vectors[index * (3 + block_words(route))];
}

/* Weights are fetched a chunk ahead, evenly under the work. Decoding a vector counts as a row. */
typedef struct prefetcher {
    const uint8_t *strip;
    int64_t panel_bytes;
    int64_t at, pace; /* in each panel; `pace` is for each row and block */
} prefetcher;

INLINE void prefetch_share(prefetcher *ahead, int rows) {
    int64_t size = ahead->panel_bytes, share = rows * ahead->pace;
    const uint8_t *first = ahead->strip + ahead->at + (ahead->at < size ? 0 : size);
    for (int64_t i = 0; i < share; i += LINE) {
        __builtin_prefetch(first + i);
        __builtin_prefetch(first + size + i);
    }
    ahead->at += share;
}

INLINE void decode_shape(kernel_shape shape, const weight_strip *w, int64_t first, int blocks,
                         prefetcher *ahead, decoded_chunk *chunk) {
    const cpu_packing p = *w->packing;
    shape.for_tiles = true;
    ROLLED (int vector = 0; vector < STRIP_VECTORS; vector++) {
        panel_lanes lanes = lanes_of(w, vector);
        for (int b = 0; b < blocks; b++) {
            prefetch_share(ahead, 1);
            decoded_block *to = decoded_at(chunk, shape.route, vector, b);
            block_scales scales = read_scales(&p, shape, lanes, first + b);
            block_codes codes = codes_at(&p, shape, lanes, first + b, &scales);
            to->scales.scale = scales.scale;
            if (shape.scaling != SCALE_PER_BLOCK)
                to->scales = scales;
            int words = unrolled_words(shape.route);
            ROLLED (int run = 0; run < block_words(shape.route) / words; run++)
                UNROLLED (int i = 0; i < words; i++)
                    to->words[run * words + i] = read_word(shape, codes, run * words + i);
        }
    }
}

/* Returns the place that the prefetcher has reached. */
OUTLINE int64_t decode_chunk(const weight_strip *w, cpu_route route, int64_t first, int blocks,
                             prefetcher ahead, decoded_chunk *chunk) {
    SWITCH_SHAPE(w->packing, route, decode_shape, w, first, blocks, &ahead, chunk)
    return ahead.at;
}

#endif
