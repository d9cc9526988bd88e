/* Packed weights to vectors, with a row of the weights in each lane. */
#ifndef NIB_SIMD_DECODE_H
#define NIB_SIMD_DECODE_H

#include "cpu/simd/grid_loads.h"
#include "cpu/simd/grid_permutations.h"
#include "cpu/simd/trits.h"

/* Of one part of a block. */
typedef struct part_scales {
    vfloat scale, offset;
    vint zero;
} part_scales;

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
INLINE vfloat nearest_code(kernel_shape shape, vfloat code) {
    return lesser(greater(code, splat(0)), splat((float)((1 << row_of(shape)->bits) - 1)));
}

/* `bytes` is where the header would have the GGUF block's first byte. */
INLINE vint load_piece(const uint8_t *bytes, bit_piece piece) {
    unsigned at = piece.at;
    return load_u8(bytes + at / 8 * PANEL) >> (int)(at % 8) & ((1 << piece.width) - 1);
}

INLINE vfloat read_small(const gguf_layout *layout, const uint8_t *bytes, unsigned index) {
    if (!layout->small.low.width)
        return splat(1);
    block_field field = array_field(layout->small, index);
    field.low.at -= 8 * small_bytes_at(layout);
    field.high.at -= 8 * small_bytes_at(layout);
    vint value = field.high.width ? load_piece(bytes, field.low) | load_piece(bytes, field.high)
                                                                       << field.low.width
                                  : load_piece(bytes, field.low);
    return to_float(array_bits(layout->small) == 8 ? (vint)((vbits)value << 24) >> 24
                                                   : value - layout->small_zero);
}

INLINE part_scales read_gguf_scales(kernel_shape shape, const uint8_t *header, int lane,
                                    int64_t part) {
    const gguf_layout *layout = &row_of(shape)->gguf;
    const uint8_t *bytes = header + (layout->minimum ? 4 : 2) * PANEL + lane;
    unsigned groups = row_of(shape)->block / layout->group, j = (unsigned)part % groups;
    vfloat step = load_f16(header + 2 * lane) * read_small(layout, bytes, j);
    if (!layout->minimum)
        return (part_scales){step};
    vfloat drop = load_f16(header + 2 * (PANEL + lane)) * read_small(layout, bytes, groups + j) *
                  (float)layout->minimum;
    vint zero = truncated(nearest_code(shape, drop / step + (0.5F + (float)shape.form.zero)));
    return (part_scales){step, multiply_add(step, to_float(zero - shape.form.zero), -drop), zero};
}

INLINE part_scales read_scales(const cpu_packing *p, kernel_shape shape, panel_lanes w,
                               int64_t block, int part) {
    scale_kind kind = row_of(shape)->scale;
    /* A constant shift lets the parts of a GGUF block share their loads. */
    int shift = kind == SCALE_INLINE ? header_shift_of(row_of(shape)->block) : p->header_shift;
    const uint8_t *header = w.panel + (block >> shift) * p->header_bytes;
    if (row_of(shape)->gguf.grid.kind)
        return (part_scales){
            read_grid_scale(shape, verbatim_at(p, shape, w, block), header + 2 * w.lane, part)};
    if (kind == SCALE_INLINE)
        return read_gguf_scales(shape, header, w.lane, block * shape.form.parts + part);
    if (kind == SCALE_E4M3 || kind == SCALE_E8M0) {
        vint codes = load_u8(header + part * PANEL + w.lane);
        return (part_scales){kind == SCALE_E4M3 ? decode_e4m3(codes) : decode_e8m0(codes)};
    }
    if (row_of(shape)->element == ELEMENT_E4M3 && p->shares_scales)
        return (part_scales){splat(float_load(header, 0, p->scale_type))};
    bool has_scales = kind == SCALE_FLOAT && p->scale_fields;
    part_scales s = {has_scales ? load_floats(header, w.lane, p->scale_type) : splat(1)};
    if (shape.form.has_offsets) {
        vint stored = load_u16(header + PANEL * p->scale_width + 2 * w.lane);
        vfloat point =
            to_float((stored ^ 0x8000) - (0x8000 - shape.form.zero + row_of(shape)->zero));
        vfloat zero = nearest_code(shape, point);
        s.offset = s.scale * (zero - point);
        s.zero = truncated(zero);
    }
    return s;
}

/* A vector's view of a block of codes, with the zero of the part that is being read. */
typedef struct block_codes {
    vint zero;
    vbits quads[QUADS]; /* verbatim weights have this and the next two in place of the lines */
    verbatim_block verbatim;
    const early_codes *early;
    const uint8_t *lines;
} block_codes;

/* Whether each entry is loaded where it is used, so that loads and products overlap. */
INLINE bool loads_late(kernel_shape shape) { return loads_entries(shape) && !shape.for_tiles; }

INLINE void read_verbatim(kernel_shape shape, block_codes *codes) {
    if (row_of(shape)->gguf.has_trits)
        UNROLLED (unsigned i = 0; i < QUADS; i++)
            codes->quads[i] = reads_trits_early(shape) ? codes->early->quads[i]
                                                       : read_trit_quad(codes->verbatim, 4 * i);
    else if (loads_entries(shape))
        UNROLLED (unsigned i = 0; i < QUADS; i++)
            codes->quads[i] = read_grid_levels(shape, codes->verbatim, codes->early, i);
    else
        read_grid_codes(shape, codes->verbatim, codes->quads);
}

INLINE block_codes codes_at(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t block,
                            const early_codes *early) {
    block_codes codes = {.zero = splat_int(shape.form.zero), .early = early};
    if (shape.form.is_verbatim)
        codes.verbatim = verbatim_at(p, shape, w, block);
    else
        codes.lines = w.panel + p->codes_offset + block * row_of(shape)->bits * LINE +
                      w.lane * (shape.form.format == NIB_F16 ? 2 : 4);
    if (shape.form.is_verbatim && !loads_late(shape))
        read_verbatim(shape, &codes);
    return codes;
}

INLINE void enter_part(kernel_shape shape, const part_scales *scales, block_codes *codes) {
    if (shape.form.has_offsets)
        codes->zero = scales->zero;
}

/* Not yet masked. */
INLINE vbits shifted_plane(const uint8_t *lines, int width, unsigned quad, unsigned more) {
    return load(lines + quad * width / 8 * LINE) >> (quad * width % 8 + more);
}

INLINE vbits read_plane(const uint8_t *lines, int width, unsigned quad) {
    return shifted_plane(lines, width, quad, 0) & 0x01010101U * ((1U << width) - 1);
}

INLINE byte_table unsigned_levels(kernel_shape shape) {
    byte_table levels;
    memcpy(&levels, CODEBOOKS[row_of(shape)->gguf.codebook], sizeof levels);
    return levels + (uint8_t)shape.form.zero;
}

/* From codes, one to a byte, to the unsigned integers that they stand for. */
INLINE vbits through_table(kernel_shape shape, vbits codes) {
    const byte_table e2m1 = {0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244};
    if (row_of(shape)->element == ELEMENT_E2M1)
        return look_up_bytes(e2m1 + (uint8_t)E2M1_ZERO, codes);
    return row_of(shape)->gguf.codebook ? look_up_bytes(unsigned_levels(shape), codes) : codes;
}

/* Four unsigned bytes to a lane. */
INLINE vbits read_quad(kernel_shape shape, const uint8_t *lines, unsigned quad) {
    int bits = row_of(shape)->bits, low = low_plane_bits(bits);
    vbits bytes = read_plane(lines, low, quad);
    if (bits > low)
        bytes |= read_plane(lines + low * LINE, bits - low, quad) << low;
    return through_table(shape, bytes);
}

/* Each lane's own zero is moved to `common`, which no code reaches. */
INLINE vbits read_levelled_quad(kernel_shape shape, block_codes block, unsigned quad, int common) {
    vbits moves = (vbits)(common - block.zero);
    moves |= moves << 8;
    return read_quad(shape, block.lines, quad) + (moves | moves << 16);
}

/* code - zero, which BF16 holds exactly unless the code is F16. */
INLINE vfloat read_element(kernel_shape shape, block_codes block, unsigned col) {
    vfloat zero = to_float(block.zero);
    if (shape.form.format == NIB_F16)
        return load_f16(block.lines + 2 * col * PANEL);
    if (shape.form.format == NIB_BF16) {
        vbits pair = load(block.lines + pair_of(col) * LINE);
        return (vfloat)(half_of(col) ? pair & 0xFFFF0000 : pair << 16);
    }
    if (LANES == 16 && row_of(shape)->bits == 4) {
        vfloat table = to_float((vint)through_table(shape, lane_numbers()) & 255);
        vbits indices = shifted_plane(block.lines, 4, col / 4, col % 4 * 8);
        return shape.form.has_offsets ? look_up_floats(table, indices) - zero
                                      : look_up_floats(table - zero, indices);
    }
    vint code = (vint)(read_quad(shape, block.lines, col / 4) >> col % 4 * 8 & 255);
    return row_of(shape)->element == ELEMENT_E4M3 ? decode_e4m3(code) : to_float(code) - zero;
}

/* Of values that BF16 holds. */
INLINE vbits make_pair(vfloat low, vfloat high) {
    return (vbits)low >> 16 | ((vbits)high & 0xFFFF0000);
}

/* In BF16, the 32 codes from `first`, less `zero`. Those past the last code begin again. */
INLINE vbits pair_table(kernel_shape shape, int bits, unsigned first, vint zero) {
    vfloat values[2];
    UNROLLED (unsigned half = 0; half < 2; half++) {
        vbits code = (2 * lane_numbers() + first + half) & ((1U << bits) - 1);
        values[half] = to_float((vint)(through_table(shape, code) & 255) - zero);
    }
    return make_pair(values[0], values[1]);
}

INLINE vbits read_pair(kernel_shape shape, block_codes block, unsigned pair) {
    int bits = row_of(shape)->bits;
    unsigned quad = pair / 2, odd = pair % 2;
    if (shape.form.format == NIB_BF16)
        return load(block.lines + pair * LINE);
    if (bits + shape.form.has_offsets > 6)
        return make_pair(read_element(shape, block, 4 * quad + odd),
                         read_element(shape, block, 4 * quad + odd + 2));
    vint zero = block.zero;
    vbits indices;
    if (shape.form.has_offsets) {
        zero = splat_int(1 << bits);
        indices = read_levelled_quad(shape, block, quad, 1 << bits++) >> 8 * odd;
    } else {
        indices = bits == low_plane_bits(bits) ? shifted_plane(block.lines, bits, quad, 8 * odd)
                                               : read_quad(shape, block.lines, quad) >> 8 * odd;
    }
    vbits table = pair_table(shape, bits, 0, zero);
    return bits < 6 ? look_up_halves(table, indices)
                    : look_up_halves_in_two(table, pair_table(shape, bits, 32, zero), indices);
}

/* What meets word `index` of a block of X. */
INLINE vbits read_word(kernel_shape shape, block_codes block, unsigned index) {
    if (loads_late(shape))
        return read_grid_levels(shape, block.verbatim, block.early, index);
    if (shape.form.is_verbatim)
        return loads_entries(shape) ? block.quads[index] : through_table(shape, block.quads[index]);
    if (shape.route == ROUTE_INT8)
        return has_common_zero(shape) ? read_levelled_quad(shape, block, index, COMMON_ZERO)
                                      : read_quad(shape, block.lines, index);
    return shape.route == ROUTE_BF16 ? read_pair(shape, block, index)
                                     : (vbits)read_element(shape, block, index);
}

/* Of a part. Code for the F32 route would be too long without a loop. */
INLINE int unrolled_words(kernel_shape shape) {
    return shape.route == ROUTE_F32 ? 8 : part_words(shape);
}

/* ---- A chunk, decoded for the first-level cache ---- */

/* A part is its part_scales, or only the scale if there are no offsets, and then its words. If the
 * input is flipped, the words are magnitudes, and their flips and the part's start follow them. */
enum { SCALE_VECTORS = 3, FLIPPED_VECTORS = 1 + 2 * QUADS + 1 };

/* It lies as [vector][block][part]. The int8 route needs the most room. */
typedef struct decoded_chunk {
    vbits vectors[STRIP_VECTORS * MAX_CHUNK_BLOCKS *
                  (LANES == 8 ? FLIPPED_VECTORS : 2 * SCALE_VECTORS + QUADS)];
} decoded_chunk;

INLINE int scale_vectors(kernel_shape shape) { return shape.form.has_offsets ? SCALE_VECTORS : 1; }

INLINE int part_vectors(kernel_shape shape) {
    return flips_input(shape) ? FLIPPED_VECTORS : scale_vectors(shape) + part_words(shape);
}

/* A block's first part. */
INLINE vbits *decoded_at(const decoded_chunk *chunk, kernel_shape shape, int vector, int block) {
    int index = vector * chunk_blocks(shape.route) + block;
    return (vbits *)&chunk->vectors[index * shape.form.parts * part_vectors(shape)];
}

INLINE part_scales decoded_scales(kernel_shape shape, const vbits *part) {
    return shape.form.has_offsets ? (part_scales){(vfloat)part[0], (vfloat)part[1], (vint)part[2]}
                                  : (part_scales){(vfloat)part[0]};
}

/* Returns their end. */
INLINE vbits *write_scales(kernel_shape shape, const part_scales *scales, vbits *to) {
    *to++ = (vbits)scales->scale;
    if (shape.form.has_offsets) {
        *to++ = (vbits)scales->offset;
        *to++ = (vbits)scales->zero;
    }
    return to;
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

/* Turns a part's quads into the words of a float route, in place, and returns their end. */
OUTLINE vbits *widen(vbits *words, int quads, cpu_route route, int zero) {
    for (int quad = quads - 1; quad >= 0; quad--) {
        vfloat values[4];
        UNROLLED (int i = 0; i < 4; i++)
            values[i] = to_float((vint)(words[quad] >> 8 * i & 255) - zero);
        if (HAS_BF16 && route == ROUTE_BF16)
            UNROLLED (int odd = 0; odd < 2; odd++)
                words[2 * quad + odd] = make_pair(values[odd], values[odd + 2]);
        else
            memcpy(&words[4 * quad], values, sizeof values);
    }
    return words + (quads << route);
}

/* Turns a block's quads into what a flipped input meets, in place, and returns its end. */
INLINE vbits *split_signs(vbits *words) {
    vshort start = {0};
    UNROLLED (int i = 0; i < QUADS; i++) {
        vbits levels = words[i] ^ 0x01010101U * BYTE_ZERO;
        vbits flips = (vbits)((vsigned_bytes)levels < 0);
        words[i] = negate_bytes(levels, levels);
        words[QUADS + i] = flips;
        start -= multiply_byte_pairs(words[i], flips);
    }
    words[2 * QUADS] = (vbits)multiply_short((vint)start, 0x10001);
    return words + 2 * QUADS + 1;
}

INLINE void decode(kernel_shape shape, const weight_strip *w, cpu_route route, int64_t first,
                   int blocks, prefetcher *fetcher, decoded_chunk *chunk) {
    const cpu_packing p = *w->packing;
    prefetcher ahead = *fetcher;
    shape.for_tiles = true;
    ROLLED (int vector = 0; vector < STRIP_VECTORS; vector++) {
        panel_lanes lanes = lanes_of(w, vector);
        kernel_shape stored = {shape.form.is_verbatim ? route : shape.route, shape.form};
        vbits *to = decoded_at(chunk, stored, vector, 0);
        early_codes early[MAX_CHUNK_BLOCKS];
        for (int i = 0; loads_entries(shape) && i < blocks; i++)
            read_indices(shape, verbatim_at(&p, shape, lanes, first + i), &early[i]);
        for (int64_t block = first; block < first + blocks; block++) {
            prefetch_share(&ahead, 1);
            block_codes codes = codes_at(&p, shape, lanes, block, &early[block - first]);
            UNROLLED (int part = 0; part < shape.form.parts; part++) {
                part_scales scales = read_scales(&p, shape, lanes, block, part);
                enter_part(shape, &scales, &codes);
                to = write_scales(shape, &scales, to);
                int words = part_words(shape), run = unrolled_words(shape);
                ROLLED (int turn = 0; turn < words / run; turn++)
                    UNROLLED (int i = 0; i < run; i++)
                        *to++ = read_word(shape, codes, part * words + turn * run + i);
                if (stored.route != shape.route)
                    to = widen(to - words, words, route, shape.form.zero);
                if (flips_input(shape))
                    to = split_signs(to - words);
            }
        }
    }
    fetcher->at = ahead.at;
}

FOR_EACH_FORMAT(decode,
                (const weight_strip *w, cpu_route route, int64_t first, int blocks,
                 prefetcher *ahead, decoded_chunk *chunk),
                route, first, blocks, ahead, chunk);

/* Returns the place that the prefetcher has reached. */
INLINE int64_t decode_chunk(const weight_strip *w, cpu_route route, int64_t first, int blocks,
                            prefetcher ahead, decoded_chunk *chunk) {
    decode_of[w->packing->form.format](w, route, first, blocks, &ahead, chunk);
    return ahead.at;
}

#endif
