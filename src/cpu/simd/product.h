/* The main loops. Both do the same arithmetic in the same order, and so give the same bits. */
#ifndef NIB_SIMD_PRODUCT_H
#define NIB_SIMD_PRODUCT_H

#include "cpu/simd/decode.h"

enum { MAX_VECTORS = 2, PREFETCH_BYTES = 2048 };

/* A block of weights for each vector of a tile: decoded already, or else still packed. */
typedef struct block_source {
    const decoded_block *decoded[MAX_VECTORS];
    block_scales scales[MAX_VECTORS];
    block_codes codes[MAX_VECTORS];
} block_source;

typedef struct tile_shape {
    int rows, vectors;
    bool is_decoded;
} tile_shape;

INLINE const input_block *input_at(const uint8_t *x, cpu_route route, int row) {
    return (const input_block *)(x + row * input_chunk_bytes(route));
}

/* Adds the products of `count` words to `parts`, which are integers on the int8 route. */
INLINE void sum_words(kernel_shape shape, tile_shape tile, const block_source *w, const uint8_t *x,
                      int first, int count, vfloat parts[][MAX_VECTORS]) {
    int step = shape.route == ROUTE_INT8 ? DOT_WORDS : 1;
    UNROLLED(int done = 0; done < count; done += step) {
        int word = first + done;
        vbits words[MAX_VECTORS][DOT_WORDS];
        UNROLLED(int v = 0; v < tile.vectors; v++)
        UNROLLED(int i = 0; i < step; i++)
        words[v][i] = tile.is_decoded ? w->decoded[v]->words[word + i]
                                      : read_word(shape, w->codes[v], word + i);
        UNROLLED(int row = 0; row < tile.rows; row++) {
            const int32_t *input = &input_at(x, shape.route, row)->words[word];
            UNROLLED(int v = 0; v < tile.vectors; v++) {
                vfloat *part = &parts[row][v];
                if (shape.route == ROUTE_INT8)
                    *part = (vfloat)dot_bytes((vint)*part, words[v], input,
                                              has_small_codes(shape.codes));
                else if (shape.route == ROUTE_BF16)
                    *part = dot_bf16(*part, words[v][0], *input);
                else
                    *part = multiply_add((vfloat)words[v][0], (vfloat)splat_int(*input), *part);
            }
        }
    }
}

INLINE const block_scales *scales_in(tile_shape tile, const block_source *w, int vector) {
    return tile.is_decoded ? &w->decoded[vector]->scales : &w->scales[vector];
}

INLINE void sum_block(kernel_shape shape, tile_shape tile, const block_source *w, const uint8_t *x,
                      vfloat sums[][MAX_VECTORS]) {
    bool integers = shape.route == ROUTE_INT8, has_offset = shape.scaling == SCALE_AND_OFFSET;
    int halves = shape.scaling == SCALE_PER_HALF ? 2 : 1, words = block_words(shape.route) / halves;
    UNROLLED(int half = 0; half < halves; half++) {
        vfloat parts[TILE_ROWS][MAX_VECTORS];
        UNROLLED(int row = 0; row < tile.rows; row++)
        UNROLLED(int v = 0; v < tile.vectors; v++) {
            int32_t start = integers ? input_at(x, shape.route, row)->starts[half] : 0;
            parts[row][v] =
                (vfloat)(integers && has_offset ? multiply_short(scales_in(tile, w, v)->zero, start)
                                                : splat_int(start));
        }
        int run = words < UNROLLED_WORDS ? words : UNROLLED_WORDS;
        ROLLED(int i = 0; i < words / run; i++)
        sum_words(shape, tile, w, x, half * words + i * run, run, parts);
        UNROLLED(int row = 0; row < tile.rows; row++)
        UNROLLED(int v = 0; v < tile.vectors; v++) {
            const input_block *input = input_at(x, shape.route, row);
            const block_scales *scales = scales_in(tile, w, v);
            vfloat scale = half ? scales->other : scales->scale, *sum = &sums[row][v];
            *sum = integers
                       ? multiply_add(to_float((vint)parts[row][v]), scale * input->scale, *sum)
                       : multiply_add(parts[row][v], scale, *sum);
            if (has_offset)
                *sum = multiply_add(scales->other, splat(input->sum), *sum);
        }
    }
}

INLINE void add_sums(tile_shape tile, vfloat sums[][MAX_VECTORS], int vector, float (*to)[STRIP]) {
    UNROLLED(int row = 0; row < tile.rows; row++)
    UNROLLED(int v = 0; v < tile.vectors; v++) {
        float *at = &to[row][(vector + v) * LANES];
        store(at, (vfloat)load(at) + sums[row][v]);
    }
}

/* ---- One row, bound by memory: weights are decoded in registers ---- */

INLINE void prefetch_block(const cpu_packing *p, kernel_shape shape, const uint8_t *panel,
                           int64_t block) {
    int bits = code_bits(shape.codes);
    UNROLLED(int line = 0; line < bits; line++)
    __builtin_prefetch(panel + (block * bits + line) * LINE + PREFETCH_BYTES);
    __builtin_prefetch(panel + p->headers_offset + (block >> p->header_shift) * p->header_bytes +
                       8 * LINE);
}

INLINE void stream_shape(kernel_shape shape, const weight_strip *w, const uint8_t *x,
                         int64_t stride, float (*to)[STRIP]) {
    const cpu_packing p = *w->packing;
    const tile_shape tile = {1, MAX_VECTORS, false};
    ROLLED(int vector = 0; vector < STRIP_VECTORS; vector += tile.vectors) {
        const uint8_t *chunk = x;
        for (int64_t block = 0; block < p.blocks; chunk += stride) {
            vfloat sums[1][MAX_VECTORS] = {{{0}}};
            int64_t end = min_i64(block + chunk_blocks(shape.route), p.blocks);
            for (const uint8_t *input = chunk; block < end;
                 block++, input += input_block_bytes(shape.route)) {
                block_source source;
                UNROLLED(int v = 0; v < tile.vectors; v++) {
                    panel_lanes lanes = lanes_of(w, vector + v);
                    if (v * LANES % PANEL == 0)
                        prefetch_block(&p, shape, lanes.panel, block);
                    source.scales[v] = read_scales(&p, shape, lanes, block);
                    source.codes[v] = codes_at(&p, shape, lanes, block, &source.scales[v]);
                }
                sum_block(shape, tile, &source, input, sums);
            }
            add_sums(tile, sums, vector, to);
        }
    }
}

static inline TARGET void stream(const weight_strip *w, cpu_route route, const uint8_t *x,
                                 int64_t stride, float sums[STRIP]) {
    float(*to)[STRIP] = memset(sums, 0, STRIP * sizeof *sums);
    switch (SHAPE(w->packing->codes, w->packing->scaling)) {
#define CASE(codes, scaling)                                                                       \
    case SHAPE(codes, scaling):                                                                    \
        if ((codes) < CODES_E4M3 && route == ROUTE_INT8)                                           \
            stream_shape((kernel_shape){ROUTE_INT8, codes, scaling}, w, x, stride, to);            \
        else                                                                                       \
            stream_shape((kernel_shape){ROUTE_F32, codes, scaling}, w, x, stride, to);             \
        break;
        FOR_SHAPES(CASE)
#undef CASE
    default:
        __builtin_unreachable();
    }
}

/* ---- Many rows, bound by arithmetic: tiles of them share a decoded chunk ---- */

INLINE void sum_tile(kernel_shape shape, int rows, const decoded_chunk *chunk, int blocks,
                     const uint8_t *x, float (*to)[STRIP]) {
    const tile_shape tile = {rows, shape.route == ROUTE_INT8 && DOT_WORDS > 1 ? 1 : 2, true};
    ROLLED(int vector = 0; vector < STRIP_VECTORS; vector += tile.vectors) {
        vfloat sums[TILE_ROWS][MAX_VECTORS];
        UNROLLED(int row = 0; row < rows; row++)
        sums[row][0] = sums[row][1] = splat(0);
        for (int block = 0; block < blocks; block++) {
            block_source source;
            UNROLLED(int v = 0; v < tile.vectors; v++)
            source.decoded[v] = decoded_at(chunk, shape.route, vector + v, block);
            sum_block(shape, tile, &source, x + block * input_block_bytes(shape.route), sums);
        }
        add_sums(tile, sums, vector, to);
    }
}

INLINE void tiles_shape(kernel_shape shape, const weight_strip *w, const uint8_t *x, int rows,
                        float (*to)[STRIP]) {
    int64_t row_bytes = input_chunk_bytes(shape.route), all = w->packing->blocks;
    decoded_chunk chunk;
    for (int64_t first = 0; first < all; first += chunk_blocks(shape.route)) {
        int blocks = (int)min_i64(chunk_blocks(shape.route), all - first), row = 0;
        decode_chunk(w, shape.route, first, blocks, &chunk);
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
            sum_tile(shape, TILE_ROWS, &chunk, blocks, x + row * row_bytes, to + row);
        for (; row + 2 <= rows; row += 2)
            sum_tile(shape, 2, &chunk, blocks, x + row * row_bytes, to + row);
        if (row < rows)
            sum_tile(shape, 1, &chunk, blocks, x + row * row_bytes, to + row);
        x += rows * row_bytes;
    }
}

/* Once decoded, codes differ only in whether they are small, and that matters only to AVX2. */
INLINE void tiles_scaled(scaling_kind scaling, const weight_strip *w, cpu_route route,
                         const uint8_t *x, int rows, float (*to)[STRIP]) {
    if (DOT_WORDS > 1 && route == ROUTE_INT8 && has_small_codes(w->packing->codes))
        tiles_shape((kernel_shape){ROUTE_INT8, CODES_4, scaling}, w, x, rows, to);
    else if (HAS_INT8 && route == ROUTE_INT8)
        tiles_shape((kernel_shape){ROUTE_INT8, CODES_8, scaling}, w, x, rows, to);
    else if (HAS_BF16 && route == ROUTE_BF16)
        tiles_shape((kernel_shape){ROUTE_BF16, CODES_8, scaling}, w, x, rows, to);
    else
        tiles_shape((kernel_shape){ROUTE_F32, CODES_8, scaling}, w, x, rows, to);
}

static TARGET void tiles(const weight_strip *w, cpu_route route, const uint8_t *x, int rows,
                         float (*sums)[STRIP]) {
    memset(sums, 0, rows * sizeof *sums);
    if (w->packing->scaling == SCALE_PER_BLOCK)
        tiles_scaled(SCALE_PER_BLOCK, w, route, x, rows, sums);
    else if (w->packing->scaling == SCALE_PER_HALF)
        tiles_scaled(SCALE_PER_HALF, w, route, x, rows, sums);
    else
        tiles_scaled(SCALE_AND_OFFSET, w, route, x, rows, sums);
}

#endif
