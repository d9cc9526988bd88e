/* The main loop for one row, which is bound by memory. Weights are decoded in registers. */
#ifndef NIB_SIMD_STREAM_H
#define NIB_SIMD_STREAM_H

#include "cpu/simd/product.h"

enum { PANEL_VECTORS = PANEL / LANES, STREAM_LEAD_BYTES = 8192, PAIRED_LEAD_BYTES = 2048 };

/* __builtin_prefetch's name for the second-level cache, which has more misses in flight than the
 * first, and so draws more of memory's bandwidth. */
enum { TO_LEVEL_2 = 2 };

INLINE vint dot_in_shorts(kernel_shape shape, block_codes codes, const input_block *x, int half,
                          vint start) {
    int words = part_words(shape);
    int run = run_of(shape, has_nibbles(shape.form.format) ? 4 : shape.form.code_bits);
    short_sum sum = {.total = start};
    UNROLLED (int i = 0; i < words; i++)
        add_word(run, i, read_word(shape, codes, half * words + i),
                 (vbits)splat_int(x->words[half * words + i]), &sum);
    return sum.total;
}

/* A codebook of whole bytes has a look-up for each nibble, which costs less than splitting them. */
INLINE bool looks_up_nibbles(kernel_shape shape) {
    return LANES == 8 && shape.route == ROUTE_INT8 && shape.form.code_bits == 8 &&
           row_of(shape)->gguf.codebook;
}

INLINE vint dot_in_nibbles(kernel_shape shape, block_codes codes, const input_block *x,
                           vint start) {
    byte_table levels = unsigned_levels(shape);
    short_sum low = {.total = start}, high = {0};
    UNROLLED (int i = 0; i < QUADS; i++) {
        vbits quad = read_plane(codes.lines, 4, i), elements = (vbits)splat_int(x->words[i]);
        add_word(words_in_a_short(4), i, look_up_bytes(levels & 15, quad), elements, &low);
        add_word(words_in_a_short(4), i, look_up_bytes(levels >> 4, quad), elements, &high);
    }
    return low.total + 16 * high.total;
}

/* In several chains, since one would wait on the latency of every step. */
INLINE vfloat stream_part(kernel_shape shape, const part_scales *scales, block_codes codes,
                          const input_block *x, int half) {
    if (sums_in_shorts(shape))
        return (vfloat)dot_in_shorts(shape, codes, x, half,
                                     (vint)part_start(shape, scales, x, half));
    if (looks_up_nibbles(shape))
        return (vfloat)dot_in_nibbles(shape, codes, x, (vint)part_start(shape, scales, x, half));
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

/* If a chunk's scales and early_codes are read before its products, the blocks that are read
 * together; else 0. Floats cannot be decoded until a zero's division is done. With 8 lanes,
 * unpacking GGUF's large blocks is slow unless each field lies at a constant place. */
INLINE unsigned early_run(kernel_shape shape) {
    if (shape.route != ROUTE_INT8)
        return shape.form.has_offsets;
    return LANES == 8 && row_of(shape)->block == LARGE_BLOCK ? LARGE_BLOCK / BLOCK : 0;
}

typedef struct early_chunk {
    vbits scales[MAX_CHUNK_BLOCKS][2][SCALE_VECTORS];
    early_codes codes[MAX_CHUNK_BLOCKS];
} early_chunk;

INLINE void read_early(const cpu_packing *p, kernel_shape shape, panel_lanes w, uint64_t first,
                       uint64_t end, early_chunk *to) {
    unsigned run = early_run(shape);
    for (uint64_t turn = first / run, at = 0; turn < end / run; turn++, at += run)
        UNROLLED (unsigned i = 0; i < run; i++) {
            int64_t block = (int64_t)(turn * run | i); /* GCC sees through this, but not a sum */
            if (loads_entries(shape))
                read_indices(shape, verbatim_at(p, shape, w, block), &to->codes[at + i]);
            else if (reads_trits_early(shape) && !i)
                read_trits(verbatim_at(p, shape, w, block), &to->codes[at]);
            UNROLLED (int half = 0; half < shape.form.parts; half++) {
                part_scales scales = read_scales(p, shape, w, block, half);
                write_scales(shape, &scales, to->scales[at + i][half]);
            }
        }
}

/* `at` is the block's place in its chunk. */
INLINE vfloat stream_block(const cpu_packing *p, kernel_shape shape, panel_lanes w, int64_t block,
                           const early_chunk *early, int64_t at, const input_block *x, vfloat sum) {
    block_codes codes = codes_at(p, shape, w, block, &early->codes[at]);
    UNROLLED (int half = 0; half < shape.form.parts; half++) {
        part_scales scales = early_run(shape) ? decoded_scales(shape, early->scales[at][half])
                                              : read_scales(p, shape, w, block, half);
        enter_part(shape, &scales, &codes);
        sum = add_part(shape, sum, stream_part(shape, &scales, codes, x, half), &scales, x, half);
    }
    return sum;
}

/* Of a strip's two. A core draws more of memory's bandwidth from two places than from one, which
 * gains where decoding is light. */
INLINE int panels_at_once(kernel_shape shape) {
    return LANES == 8 && shape.route == ROUTE_INT8 && !early_run(shape) ? 2 : 1;
}

/* Prefetches walk straight through a panel, and on to the headers of the one that takes its place.
 */
INLINE void prefetch_block(const cpu_packing *p, kernel_shape shape, const uint8_t *panel,
                           int64_t at) {
    int64_t skipped = at < p->panel_bytes ? 0 : (panels_at_once(shape) - 1) * p->panel_bytes;
    UNROLLED (int line = 0; line <= row_of(shape)->bits / PANEL_VECTORS; line++)
        __builtin_prefetch(panel + at + skipped + line * LINE, 0, TO_LEVEL_2);
}

/* From the strip's panel `index`, unless that was taken with the one before. */
INLINE void stream_panels(kernel_shape shape, const weight_strip *w, int index, const uint8_t *x,
                          float to[STRIP]) {
    int count = panels_at_once(shape);
    if ((shape.route == ROUTE_INT8 && !HAS_INT8) || index % count)
        return;
    const cpu_packing packing = *w->packing, *p = &packing;
    const uint8_t *const panels[2] = {w->panels[index], w->panels[1]};
    int64_t ahead = p->codes_offset + (count == 1 ? STREAM_LEAD_BYTES : PAIRED_LEAD_BYTES);
    int64_t pace = ceil_div(p->panel_bytes, p->blocks * PANEL_VECTORS);
    for (int64_t first = 0; first < p->blocks; first += chunk_blocks(shape.route))
        ROLLED (int lane = 0; lane < PANEL; lane += LANES) {
            int64_t end = min_i64(first + chunk_blocks(shape.route), p->blocks);
            early_chunk early;
            if (early_run(shape))
                read_early(p, shape, (panel_lanes){panels[0], lane}, first, end, &early);
            vfloat sums[2] = {0};
            for (int64_t block = first; block < end; block++, ahead += pace) {
                const input_block *input =
                    (const input_block *)(x + block * input_block_bytes(shape.route));
                UNROLLED (int i = 0; i < count; i++) {
                    prefetch_block(p, shape, panels[i], ahead);
                    sums[i] = stream_block(p, shape, (panel_lanes){panels[i], lane}, block, &early,
                                           block - first, input, sums[i]);
                }
            }
            UNROLLED (int i = 0; i < count; i++)
                add_to(to + (index + i) * PANEL + lane, sums[i]);
        }
}

FOR_EACH_FORMAT(stream_panels,
                (const weight_strip *w, cpu_route route, int index, const uint8_t *x, float *sums),
                index, x, sums);

static TARGET void stream(const weight_strip *w, cpu_route route, const uint8_t *x,
                          float sums[STRIP]) {
    memset(sums, 0, STRIP * sizeof *sums);
    for (int i = 0; i < 2; i++)
        stream_panels_of[w->packing->form.format](w, route, i, x, sums);
}

#endif
