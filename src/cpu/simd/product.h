/* The main loops. */
#ifndef NIB_SIMD_PRODUCT_H
#define NIB_SIMD_PRODUCT_H

#include "cpu/simd/decode.h"

enum { MAX_VECTORS = 2, STREAM_LEAD_BYTES = 8192, TILES_LEAD_BYTES = 2048 };

/* __builtin_prefetch's name for the second-level cache, which has more misses in flight than the
 * first, and so draws more of memory's bandwidth. */
enum { TO_LEVEL_2 = 2 };

/* ---- Steps that both take. A part is one scale's products: an integer on the int8 route. ---- */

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

/* ---- One row, bound by memory: weights are decoded in registers ---- */

/* In several chains, since one would wait on the latency of every step. */
INLINE vfloat stream_part(kernel_shape shape, const part_scales *scales, block_codes codes,
                          const input_block *x, int half) {
    int step = words_of_step(shape), words = part_words(shape), run = unrolled_words(shape);
    vfloat chains[4] = {{0}};
    int count = shape.route == ROUTE_INT8 ? 2 : 4;
    ROLLED (int first = 0; first < words / run; first++)
        UNROLLED (int i = 0; i < run / step; i++) {
            int word = half * words + first * run + i * step;
            vbits w[DOT_WORDS];
            UNROLLED (int j = 0; j < step; j++)
                w[j] = read_word(shape, codes, word + j);
            chains[i % count] = add_step(shape, chains[i % count], w, &x->words[word]);
        }
    if (shape.route == ROUTE_INT8)
        return (vfloat)((vint)chains[0] + (vint)chains[1] +
                        (vint)part_start(shape, scales, x, half));
    return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

/* If a chunk's scales are read before its codes, the blocks whose scales are read together; else 0.
 * Floats cannot be decoded until a zero's division is done. With 8 lanes, unpacking the scales of
 * GGUF's large blocks is slow unless each field lies at a constant place. */
INLINE unsigned early_run(kernel_shape shape) {
    if (shape.route != ROUTE_INT8)
        return shape.form.has_offsets;
    return LANES == 8 && row_of(shape)->block == 256 && !shape.form.is_verbatim ? 256 / BLOCK : 0;
}

INLINE void read_early_scales(const cpu_packing *p, kernel_shape shape, panel_lanes w,
                              uint64_t first, uint64_t end, part_scales (*to)[2]) {
    unsigned run = early_run(shape);
    for (uint64_t turn = first / run; turn < end / run; turn++, to += run)
        UNROLLED (unsigned i = 0; i < run; i++)
            UNROLLED (int half = 0; half < shape.form.parts; half++)
                to[i][half] = read_scales(p, shape, w, (int64_t)(turn * run + i), half);
}

/* Prefetches walk straight through memory, and so meet the next panel's headers on their way. */
INLINE void stream_panel(kernel_shape shape, const weight_strip *w, const uint8_t *panel,
                         const uint8_t *x, float sums[PANEL]) {
    enum { VECTORS = PANEL / LANES };
    if (shape.route == ROUTE_INT8 && !HAS_INT8)
        return;
    const cpu_packing p = *w->packing;
    const uint8_t *ahead = panel + p.codes_offset + STREAM_LEAD_BYTES;
    int64_t pace = ceil_div(p.panel_bytes, p.blocks * VECTORS);
    for (int64_t first = 0; first < p.blocks; first += chunk_blocks(shape.route))
        ROLLED (int lane = 0; lane < PANEL; lane += LANES) {
            panel_lanes lanes = {panel, lane};
            int64_t end = min_i64(first + chunk_blocks(shape.route), p.blocks);
            bool is_early = early_run(shape);
            part_scales early[MAX_CHUNK_BLOCKS][2];
            if (is_early)
                read_early_scales(&p, shape, lanes, first, end, early);
            early_entries entries;
            look_up_early(&p, shape, lanes, first, (int)(end - first), &entries);
            vfloat sum = splat(0);
            for (int64_t block = first; block < end; block++, ahead += pace) {
                UNROLLED (int line = 0; line <= row_of(shape)->bits / VECTORS; line++)
                    __builtin_prefetch(ahead + line * LINE, 0, TO_LEVEL_2);
                const input_block *input =
                    (const input_block *)(x + block * input_block_bytes(shape.route));
                block_codes codes = codes_at(&p, shape, lanes, block, &entries);
                UNROLLED (int half = 0; half < shape.form.parts; half++) {
                    part_scales scales = is_early ? early[block - first][half]
                                                  : read_scales(&p, shape, lanes, block, half);
                    enter_part(shape, &scales, &codes);
                    sum = add_part(shape, sum, stream_part(shape, &scales, codes, input, half),
                                   &scales, input, half);
                }
            }
            add_to(sums + lane, sum);
        }
}

FOR_EACH_FORMAT(stream_panel,
                (const weight_strip *w, cpu_route route, const uint8_t *panel, const uint8_t *x,
                 float *sums),
                panel, x, sums);

static TARGET void stream(const weight_strip *w, cpu_route route, const uint8_t *x,
                          float sums[STRIP]) {
    memset(sums, 0, STRIP * sizeof *sums);
    for (int i = 0; i < 2; i++)
        stream_panel_of[w->packing->form.format](w, route, w->panels[i], x, sums + i * PANEL);
}

/* ---- Many rows, bound by arithmetic: tiles of them share a decoded chunk ---- */

INLINE int tile_vectors(kernel_shape shape) { return words_of_step(shape) > 1 ? 1 : MAX_VECTORS; }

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
                tile_part(shape, rows, w, x + block * input_block_bytes(shape.route), half, sums);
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
        for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
            sum_tile(shape, TILE_ROWS, &chunk, blocks, x + row * row_bytes, &ahead, to + row);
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
    if ((DOT_WORDS > 1 || has_common_zero(small)) && bits == SMALL_CODE_BITS)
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
