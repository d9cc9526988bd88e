/* The main loop for many rows, which is bound by arithmetic. Tiles share a decoded chunk. */
#ifndef NIB_SIMD_TILES_H
#define NIB_SIMD_TILES_H

#include "cpu/simd/product.h"

enum { MAX_VECTORS = 2, TILES_LEAD_BYTES = 2048 };

INLINE bool is_tile_of_shorts(kernel_shape shape) {
    return sums_in_shorts(shape) || flips_input(shape);
}

/* A tile of shorts has two sums for each vector of each row, and 16 registers. */
INLINE int tile_rows(kernel_shape shape) {
    return is_tile_of_shorts(shape) ? TILE_ROWS / 2 : TILE_ROWS;
}

INLINE int tile_vectors(kernel_shape shape) {
    return words_of_step(shape) > 1 && !is_tile_of_shorts(shape) ? 1 : MAX_VECTORS;
}

INLINE const input_block *input_at(const uint8_t *x, cpu_route route, int row) {
    return (const input_block *)(x + row * input_chunk_bytes(route));
}

/* `word` counts from the start of the part. */
INLINE void tile_step(kernel_shape shape, int rows, const vbits *const *w, const uint8_t *x,
                      int half, int word, vfloat parts[][MAX_VECTORS]) {
    vbits words[MAX_VECTORS][DOT_WORDS];
    UNROLLED (int v = 0; v < tile_vectors(shape); v++)
        UNROLLED (int i = 0; i < words_of_step(shape); i++)
            words[v][i] = w[v][scale_vectors(shape) + word + i];
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int v = 0; v < tile_vectors(shape); v++)
            parts[row][v] =
                add_step(shape, parts[row][v], words[v],
                         &input_at(x, shape.route, row)->words[half * part_words(shape) + word]);
}

INLINE void tile_part(kernel_shape shape, int rows, const vbits *const *w, const uint8_t *x,
                      int half, vfloat sums[][MAX_VECTORS]) {
    int words = part_words(shape), run = words < 8 ? words : 8;
    vfloat parts[TILE_ROWS][MAX_VECTORS];
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int v = 0; v < tile_vectors(shape); v++) {
            part_scales scales = decoded_scales(shape, w[v]);
            parts[row][v] = part_start(shape, &scales, input_at(x, shape.route, row), half);
        }
    ROLLED (int first = 0; first < words / run; first++)
        UNROLLED (int i = 0; i < run; i += words_of_step(shape))
            tile_step(shape, rows, w, x, half, first * run + i, parts);
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int v = 0; v < tile_vectors(shape); v++) {
            part_scales scales = decoded_scales(shape, w[v]);
            sums[row][v] = add_part(shape, sums[row][v], parts[row][v], &scales,
                                    input_at(x, shape.route, row), half);
        }
}

/* Word `index` of a part, for one row and one vector. The total starts only when it is first added
 * to, since it would hold a register until then. */
INLINE void tile_word(kernel_shape shape, const vbits *w, const input_block *x, int half, int index,
                      short_sum *part, vfloat *sum) {
    bool flips = flips_input(shape);
    int words = part_words(shape), run = flips ? 1 : run_of(shape, shape.form.code_bits);
    const vbits *own = w + scale_vectors(shape);
    vbits elements = (vbits)splat_int(x->words[half * words + index]);
    part_scales scales = decoded_scales(shape, w);
    if (index + 1 == run)
        part->total = flips ? (vint)own[2 * words] : (vint)part_start(shape, &scales, x, half);
    add_word(run, index, own[index], flips ? elements ^ own[words + index] : elements, part);
    if (index + 1 == words)
        *sum = add_part(shape, *sum, (vfloat)part->total, &scales, x, half);
}

/* Clang unrolls the outer loop only if its bound is a literal. */
INLINE void tile_part_in_shorts(kernel_shape shape, int rows, const vbits *const *w,
                                const uint8_t *x, int half, vfloat sums[][MAX_VECTORS]) {
    short_sum parts[TILE_ROWS][MAX_VECTORS];
    UNROLLED (int i = 0; i < QUADS; i++)
        UNROLLED (int row = 0; row < rows; row++)
            UNROLLED (int v = 0; v < MAX_VECTORS; v++)
                if (i < part_words(shape))
                    tile_word(shape, w[v], input_at(x, shape.route, row), half, i, &parts[row][v],
                              &sums[row][v]);
}

INLINE void sum_tile(kernel_shape shape, int rows, const decoded_chunk *chunk, int blocks,
                     const uint8_t *x, prefetcher *ahead, float (*to)[STRIP]) {
    ROLLED (int vector = 0; vector < STRIP_VECTORS; vector += tile_vectors(shape)) {
        vfloat sums[TILE_ROWS][MAX_VECTORS];
        UNROLLED (int row = 0; row < rows; row++)
            sums[row][0] = sums[row][1] = splat(0);
        for (int block = 0; block < blocks; block++) {
            prefetch_share(ahead, rows);
            UNROLLED (int half = 0; half < shape.form.parts; half++) {
                const vbits *w[MAX_VECTORS];
                UNROLLED (int v = 0; v < tile_vectors(shape); v++)
                    w[v] = decoded_at(chunk, shape, vector + v, block) + half * part_vectors(shape);
                const uint8_t *input = x + block * input_block_bytes(shape.route);
                if (is_tile_of_shorts(shape))
                    tile_part_in_shorts(shape, rows, w, input, half, sums);
                else
                    tile_part(shape, rows, w, input, half, sums);
            }
        }
        UNROLLED (int row = 0; row < rows; row++)
            UNROLLED (int v = 0; v < tile_vectors(shape); v++)
                add_to(&to[row][(vector + v) * LANES], sums[row][v]);
    }
}

INLINE void tiles_shape(kernel_shape shape, const weight_strip *w, const uint8_t *x, int rows,
                        float (*to)[STRIP]) {
    int64_t row_bytes = input_chunk_bytes(shape.route), all = w->packing->blocks;
    int64_t panel_bytes = w->packing->panel_bytes, turns = STRIP_VECTORS / tile_vectors(shape);
    int64_t lead = ceil_div(panel_bytes, all) * chunk_blocks(shape.route) + TILES_LEAD_BYTES;
    prefetcher ahead = {w->panels[0], panel_bytes, w->packing->codes_offset + lead,
                        ceil_div(panel_bytes, all * (rows * turns + STRIP_VECTORS))};
    decoded_chunk chunk;
    for (int64_t first = 0; first < all; first += chunk_blocks(shape.route)) {
        int blocks = (int)min_i64(chunk_blocks(shape.route), all - first), row = 0;
        ahead.at = decode_chunk(w, shape.route, first, blocks, ahead, &chunk);
        for (; row + tile_rows(shape) <= rows; row += tile_rows(shape))
            sum_tile(shape, tile_rows(shape), &chunk, blocks, x + row * row_bytes, &ahead,
                     to + row);
        for (; row + 2 <= rows; row += 2)
            sum_tile(shape, 2, &chunk, blocks, x + row * row_bytes, &ahead, to + row);
        if (row < rows)
            sum_tile(shape, 1, &chunk, blocks, x + row * row_bytes, &ahead, to + row);
        x += rows * row_bytes;
    }
}

/* Once decoded, codes differ only in their bits. */
INLINE kernel_shape int8_tile(weight_form form, int code_bits) {
    form.code_bits = code_bits;
    return (kernel_shape){ROUTE_INT8, form, .for_tiles = true};
}

/* Only GGUF types with no offsets have codes of 6 or 7 bits. */
INLINE void tiles_scaled(int parts, bool has_offsets, const weight_strip *w, cpu_route route,
                         const uint8_t *x, int rows, float (*to)[STRIP]) {
    const weight_form form = {.parts = parts, .has_offsets = has_offsets};
    const kernel_shape small = int8_tile(form, SMALL_CODE_BITS);
    int bits = route == ROUTE_INT8 ? w->packing->form.code_bits : 0;
    if (LANES == 8 && parts == 1 && bits && has_nibbles(w->packing->form.format))
        tiles_shape(int8_tile(form, 4), w, x, rows, to);
    else if ((DOT_WORDS > 1 || has_common_zero(small)) && bits == SMALL_CODE_BITS)
        tiles_shape(small, w, x, rows, to);
    else if (DOT_WORDS > 1 && !has_offsets && bits == 6)
        tiles_shape(int8_tile(form, 6), w, x, rows, to);
    else if (DOT_WORDS > 1 && !has_offsets && bits == 7)
        tiles_shape(int8_tile(form, 7), w, x, rows, to);
    else if (HAS_INT8 && route == ROUTE_INT8)
        tiles_shape(int8_tile(form, 8), w, x, rows, to);
    else if (HAS_BF16 && route == ROUTE_BF16)
        tiles_shape((kernel_shape){ROUTE_BF16, form}, w, x, rows, to);
    else
        tiles_shape((kernel_shape){ROUTE_F32, form}, w, x, rows, to);
}

/* A function each: with more than 100 loops in one, GCC allocates their registers badly. */
#define TILES(name, parts, has_offsets)                                                            \
    OUTLINE void name(const weight_strip *w, cpu_route route, const uint8_t *x, int rows,          \
                      float(*to)[STRIP]) {                                                         \
        tiles_scaled(parts, has_offsets, w, route, x, rows, to);                                   \
    }
TILES(whole_blocks, 1, false)
TILES(whole_blocks_with_offsets, 1, true)
TILES(half_blocks, 2, false)
TILES(half_blocks_with_offsets, 2, true)

static TARGET void tiles(const weight_strip *w, cpu_route route, const uint8_t *x, int rows,
                         float (*sums)[STRIP]) {
    memset(sums, 0, rows * sizeof *sums);
    weight_form form = w->packing->form;
    (form.parts == 1
         ? (form.has_offsets ? whole_blocks_with_offsets : whole_blocks)
         : (form.has_offsets ? half_blocks_with_offsets : half_blocks))(w, route, x, rows, sums);
}

#endif
