#include "format/gguf.h"

#include "format/codec.h"
#include "tables/grids.h"

#include <float.h>

enum { HALF_RUN = GGUF_RUN / 2 };

/* Half a run's fields lie in neighbouring bytes, unless the plane is a stream. That case has its
 * own loop because the other can be vectorised. */
static void read_plane(const uint8_t *restrict block, bit_plane plane, int first, int place,
                       uint8_t *restrict codes) {
    bit_piece start = plane_piece(plane, first);
    int mask = (1 << plane.width) - 1;
    block += start.at / 8;
    if (plane.run == 1)
        for (unsigned i = 0, bit = 0; i < HALF_RUN; i++, bit += plane.width)
            codes[i] |= (uint8_t)((block[bit / 8] >> bit % 8 & mask) << place);
    else if (plane.width)
        for (int i = 0; i < HALF_RUN; i++)
            codes[i] |= (uint8_t)((block[i] >> start.at % 8 & mask) << place);
}

static void write_plane(uint8_t *block, bit_plane plane, int first, int place,
                        const uint8_t *codes) {
    bit_piece piece = plane_piece(plane, first);
    for (int i = 0; i < HALF_RUN; i++, piece.at += plane.run == 1 ? plane.width : 8)
        write_piece(block, piece, codes[i] >> place);
}

/* Of the group that holds `column` of the block. Level 0 is its scale, and level 1 its minimum. */
static block_field small_field(const format_info *info, int level, int column) {
    return array_field(info->gguf.small, (level * info->block + column) / info->gguf.group);
}

static int small_value(const format_info *info, const uint8_t *block, int level, int column) {
    if (!array_bits(info->gguf.small))
        return 1;
    return (int8_t)read_field(block, small_field(info, level, column)) - info->gguf.small_zero;
}

static unsigned rank_in(unsigned entry, int cols, int col) {
    return cols == 4 ? entry >> (col % 2 * 8 + col / 2 * 4) & 7
                     : entry >> (col % 2 * 8 + col / 2 * 2) & 3;
}

static gguf_run read_grid_run(const grid_layout *grid, const uint8_t *block, int column) {
    gguf_run run = {.d = (uint16_t)join_nibbles(block, grid->scattered_d)};
    if (!grid->scattered_d.width)
        memcpy(&run.d, block, 2);
    for (int half = 0; half < 2; half++)
        run.scales[half] =
            (int8_t)(2 * read_bits(block, grid->scales, column + half * HALF_RUN) + 1);
    for (int first = 0; first < GGUF_RUN; first += grid->low.cols) {
        unsigned entry = GRIDS[grid->kind].entries[read_grid_index(block, *grid, column + first)];
        unsigned signs = read_bits(block, grid->signs, column + first);
        if (grid->signs.width == 7)
            signs |= __builtin_parity(signs) << 7;
        else if (grid->signs.width == 1)
            signs *= 0xFF;
        for (int i = 0; i < grid->low.cols; i++)
            run.codes[first + i] =
                rank_in(entry, grid->low.cols, i) | (signs >> (first + i) % 8 & 1) << 3;
    }
    return run;
}

gguf_run gguf_read_run(nib_format format, const uint8_t *row, int64_t index) {
    const format_info *info = format_get(format);
    const gguf_layout *layout = &info->gguf;
    const uint8_t *block = row + index * GGUF_RUN / info->block * layout->bytes;
    int column = (int)(index * GGUF_RUN % info->block);
    if (layout->grid.kind)
        return read_grid_run(&layout->grid, block, column);
    gguf_run run = {0};
    memcpy(&run.d, block + layout->factors_at, 2);
    if (layout->minimum)
        memcpy(&run.dmin, block + layout->factors_at + 2, 2);
    for (int half = 0; half < 2; half++, column += HALF_RUN) {
        uint8_t *codes = run.codes + half * HALF_RUN;
        if (layout->has_trits)
            for (int i = 0; i < HALF_RUN; i++)
                codes[i] = (uint8_t)read_trit(block, column + i);
        read_plane(block, layout->codes.low, column, 0, codes);
        read_plane(block, layout->codes.high, column, layout->codes.low.width, codes);
        run.scales[half] = (int8_t)small_value(info, block, 0, column);
        if (layout->minimum)
            run.minima[half] = (int8_t)(layout->minimum * small_value(info, block, 1, column));
    }
    return run;
}

void gguf_write_run(nib_format format, uint8_t *row, int64_t index, const gguf_run *run) {
    const format_info *info = format_get(format);
    const gguf_layout *layout = &info->gguf;
    uint8_t *block = row + index * GGUF_RUN / info->block * layout->bytes;
    int column = (int)(index * GGUF_RUN % info->block);
    memcpy(block + layout->factors_at, &run->d, 2);
    if (layout->minimum)
        memcpy(block + layout->factors_at + 2, &run->dmin, 2);
    for (int half = 0; half < 2; half++, column += HALF_RUN) {
        const uint8_t *codes = run->codes + half * HALF_RUN;
        write_plane(block, layout->codes.low, column, 0, codes);
        write_plane(block, layout->codes.high, column, layout->codes.low.width, codes);
        write_field(block, small_field(info, 0, column), run->scales[half] + layout->small_zero);
        if (layout->minimum)
            write_field(block, small_field(info, 1, column), layout->minimum * run->minima[half]);
    }
}

void gguf_decode(nib_format format, const uint8_t *row, int64_t col, int count, double *values) {
    const format_info *info = format_get(format);
    for (int64_t end = col + count; col < end;) {
        gguf_run run = gguf_read_run(format, row, col / GGUF_RUN);
        double d = f16_decode(run.d), dmin = f16_decode(run.dmin);
        if (info->gguf.grid.kind)
            d /= info->gguf.grid.divisor;
        for (int64_t i = col % GGUF_RUN; i < GGUF_RUN && col < end; i++, col++) {
            uint8_t code = run.codes[i];
            int integer = info->gguf.codebook ? CODEBOOKS[info->gguf.codebook][code]
                                              : (int8_t)code - info->zero;
            int64_t half = i / HALF_RUN;
            *values++ = d * (run.scales[half] * integer) - dmin * run.minima[half];
        }
    }
}

/* ggml's reference: d = amax / 127 in FP32, and elements x * (1 / d) with ties away from zero. The
 * stored sum is d times the sum of the elements. */
void q8_1_encode(const float values[GGUF_RUN], uint8_t *block) {
    float d = finite_amax(values, GGUF_RUN) / 127, inverse = 1 / d;
    int sum = 0;
    for (int i = 0; i < GGUF_RUN; i++) {
        int element = d >= FLT_MIN ? (int)roundf(values[i] * inverse) : 0;
        block[4 + i] = (uint8_t)element;
        sum += element;
    }
    float_store(block, 0, NIB_F16, d);
    float_store(block, 1, NIB_F16, (float)sum * d);
}
