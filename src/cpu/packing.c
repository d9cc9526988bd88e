#include "cpu/packing.h"

#include "cpu/cpu.h"
#include "format/codec.h"
#include "format/gguf.h"

#include <string.h>

static void describe_header(const nib_weights_desc *desc, cpu_packing *p) {
    const nib_encoding *encoding = &desc->weights;
    const format_info *info = format_get(encoding->format);
    if (info->scale == SCALE_INLINE) {
        p->scale_fields = info->gguf.minimum ? 2 : info->gguf.grid.scattered_d.width ? 0 : 1;
        p->scale_width = 2;
        p->byte_fields =
            p->scale_fields * info->block / info->gguf.group * array_bits(info->gguf.small) / 8;
    } else if (encoding->group) {
        p->scale_fields = p->form.parts;
        p->scale_width = matrix_scale_bytes(&(nib_matrix){.encoding = *encoding});
        p->scale_type = encoding->scale_type;
        p->shares_scales =
            encoding->group_rows > 1 && !(desc->halves == NIB_HALVES_SPLIT && desc->n % STRIP);
    }
    int zero_bytes = encoding->flags & NIB_HAS_ZERO_POINTS ? sizeof(int16_t) : 0;
    p->header_bytes = (p->scale_fields * p->scale_width + p->byte_fields + zero_bytes) *
                      (p->shares_scales ? 1 : PANEL);
}

cpu_packing cpu_packing_of(const nib_weights_desc *desc) {
    const nib_encoding *encoding = &desc->weights;
    const format_info *info = format_get(encoding->format);
    bool split = desc->halves == NIB_HALVES_SPLIT;
    cpu_packing p = {form_of(encoding->format, encoding->flags & NIB_HAS_ZERO_POINTS)};
    describe_header(desc, &p);
    int64_t span = info->block ? info->block : encoding->group ? encoding->group : desc->k;
    while ((int64_t)BLOCK << p.header_shift < span)
        p.header_shift++;

    p.halves = desc->halves;
    p.n = desc->n;
    p.k = desc->k;
    p.blocks = ceil_div(p.k, BLOCK);
    p.panels = split ? 2 * ceil_div(p.n / 2, PANEL) : ceil_div(p.n, PANEL);
    int64_t headers = ceil_div(p.blocks, (int64_t)1 << p.header_shift);
    p.codes_offset = round_up(headers * p.header_bytes, LINE);
    int64_t lines = p.form.is_verbatim ? headers * (info->gguf.bytes / 4) : p.blocks * info->bits;
    p.panel_bytes = p.codes_offset + lines * LINE;
    p.strips_offset = p.panels * p.panel_bytes;
    p.order_offset =
        p.strips_offset + round_up(ceil_div(p.panels, 2) * (int64_t)sizeof(strip_rows), LINE);
    bool ordered = encoding->flags & NIB_HAS_COLUMN_ORDER;
    p.slice_bytes = p.order_offset + (ordered ? round_up(4 * p.k, LINE) : 0);
    return p;
}

row_range packing_rows(const cpu_packing *p, int64_t panel) {
    int parts = p->halves == NIB_HALVES_SPLIT ? 2 : 1;
    int64_t height = p->n / parts, first = panel / parts * PANEL;
    return (row_range){panel % parts * height + first,
                       (int)max_i64(min_i64(PANEL, height - first), 0)};
}

/* One description of the layout serves both directions. */
typedef struct transfer {
    const cpu_packing *p;
    const nib_matrix *matrix;
    uint8_t *slice;
    bool packing;
} transfer;

FOLDED void move(const transfer *t, void *packed, void *standard, size_t bytes) {
    memcpy(t->packing ? packed : standard, t->packing ? standard : packed, bytes);
}

static void move_header(const transfer *t, int64_t row, int lane, int64_t index, uint8_t *header) {
    const cpu_packing *p = t->p;
    const nib_matrix *matrix = t->matrix;
    const gguf_layout *gguf = &FORMATS[p->form.format].gguf;
    uint8_t *gguf_block = matrix_row(matrix, row) + index * gguf->bytes;
    for (int i = 0; i < p->scale_fields; i++, header += PANEL * p->scale_width) {
        int64_t block = index * p->scale_fields + i;
        uint8_t *packed = header + (p->shares_scales ? 0 : lane * p->scale_width);
        if (gguf->bytes)
            move(t, packed, gguf_block + gguf->factors_at + 2 * i, 2);
        else if (block * matrix->encoding.group < p->k)
            move(t, packed, matrix_scale_at(matrix, row, block), p->scale_width);
    }
    for (int i = 0; i < p->byte_fields; i++)
        move(t, header + i * PANEL + lane, gguf_block + small_bytes_at(gguf) + i, 1);
    if (matrix->zero_points)
        move(t, header + 2 * lane,
             (uint8_t *)matrix->zero_points + row * matrix->zero_stride + 2 * index, 2);
}

/* `width` bits, at `place` in each code. */
FOLDED void move_plane(const transfer *t, uint8_t *lines, int width, int place, uint32_t *quads) {
    uint32_t mask = 0x01010101U * ((1U << width) - 1);
    int per_line = 8 / width;
    for (int line = 0; line < width; line++) {
        uint32_t word = 0, *own = quads + line * per_line;
        for (int i = 0; t->packing && i < per_line; i++)
            word |= (own[i] >> place & mask) << i * width;
        move(t, lines + line * LINE, &word, sizeof word);
        for (int i = 0; !t->packing && i < per_line; i++)
            own[i] |= (word >> i * width & mask) << place;
    }
}

/* Between a stream of codes, which may end early, and a byte for each. */
FOLDED void spread_codes(const uint8_t *stream, int count, int bits, uint8_t *codes) {
    uint8_t whole[BLOCK + 1] = {0};
    memcpy(whole, stream, count == BLOCK ? BLOCK * bits / 8 : ceil_div(count * bits, 8));
#pragma GCC unroll 32
    for (int i = 0; i < BLOCK; i++)
        codes[i] = (whole[i * bits / 8] | whole[i * bits / 8 + 1] << 8) >> i * bits % 8 &
                   ((1 << bits) - 1);
}

FOLDED void move_codes(const transfer *t, int64_t row, int64_t block, int bits, uint8_t *lines) {
    const nib_matrix *matrix = t->matrix;
    nib_format format = matrix->encoding.format;
    uint8_t *data = matrix_row(matrix, row);
    int count = (int)min_i64(BLOCK, matrix->cols - block * BLOCK), low = low_plane_bits(bits);
    bool is_gguf = format_is_gguf(format);
    gguf_run run = is_gguf ? gguf_read_run(format, data, block) : (gguf_run){0};
    uint32_t quads[BLOCK / 4] = {0}, flip = bits == 8 ? 0x01010101U * t->p->form.zero : 0;
    if (t->packing) {
        if (!is_gguf)
            spread_codes(data + block * (BLOCK * bits / 8), count, bits, run.codes);
        memcpy(quads, run.codes, BLOCK);
    }
    for (int i = 0; i < BLOCK / 4 && t->packing; i++)
        quads[i] ^= flip;
    move_plane(t, lines, low, 0, quads);
    if (bits > low)
        move_plane(t, lines + low * LINE, bits - low, low, quads);
    if (t->packing)
        return;
    for (int i = 0; i < BLOCK / 4; i++)
        quads[i] ^= flip;
    memcpy(run.codes, quads, BLOCK);
    if (is_gguf)
        gguf_write_run(format, data, block, &run);
    else
        matrix_write_codes(matrix, row, block * BLOCK, count, run.codes);
}

FOLDED void move_blocks(const transfer *t, int64_t row, int bits, uint8_t *lane) {
    for (int64_t block = 0; block < t->p->blocks; block++)
        move_codes(t, row, block, bits, lane + block * bits * LINE);
}

/* Headers go first, because writing a GGUF run keeps the scales that it finds. */
static void move_row(const transfer *t, int64_t row, int lane, uint8_t *panel) {
    const cpu_packing *p = t->p;
    for (int64_t index = 0; p->header_bytes && index << p->header_shift < p->blocks; index++)
        move_header(t, row, lane, index, panel + index * p->header_bytes);
    uint8_t *codes = panel + p->codes_offset;
    const format_info *info = &FORMATS[p->form.format];
    if (info->element == ELEMENT_FLOAT) {
        for (int64_t col = 0; col < p->k; col++) {
            int64_t place = p->form.format == NIB_F16
                                ? col * PANEL + lane
                                : 2 * (pair_of(col) * PANEL + lane) + half_of(col);
            move(t, codes + 2 * place, matrix_row(t->matrix, row) + 2 * col, 2);
        }
        return;
    }
    if (p->form.is_verbatim) {
        uint8_t *block = matrix_row(t->matrix, row) + words_at(&info->gguf);
        for (int64_t col = 0; col < p->k; col += info->block, block += info->gguf.bytes)
            for (int word = 0; word < info->gguf.bytes / 4; word++, codes += LINE)
                move(t, codes + 4 * lane, block + 4 * word, 4);
        return;
    }
    switch (info->bits) { /* a constant width is several times as fast */
#define CASE(bits)                                                                                 \
    case bits:                                                                                     \
        move_blocks(t, row, bits, codes + 4 * lane);                                               \
        break
        CASE(2);
        CASE(3);
        CASE(4);
        CASE(5);
        CASE(6);
        CASE(8);
#undef CASE
    default:
        move_blocks(t, row, info->bits, codes + 4 * lane);
    }
}

static bool is_nonzero(const nib_matrix *matrix, int64_t row, int64_t col, int64_t count) {
    for (int64_t end = min_i64(col + count, matrix->cols); col < end; col++) {
        double value;
        matrix_read(matrix, row, col, 1, &value);
        if (value != 0)
            return true;
    }
    return false;
}

/* Widens the strip's bounds. No element under a block scale is less than E4M3's least, 2^-9. */
static void bound_row(const nib_matrix *matrix, int64_t row, strip_rows *about) {
    float gain = about->gain, least = about->least;
    for (int64_t col = 0; matrix->encoding.format == NIB_BF16 && col < matrix->cols; col++) {
        float size = fabsf(float_load(matrix_row(matrix, row), col, NIB_BF16));
        gain = size > gain ? size : gain;
        least = size < least && size > 0 ? size : least;
    }
    int64_t group = matrix->encoding.group;
    for (int64_t block = 0, end = matrix_scale_cols(matrix); block < end; block++) {
        float size = fabsf(matrix_block_scale(matrix, row, block));
        gain = size > gain ? size : gain;
        if (size < 0x1p9F * least && is_nonzero(matrix, row, block * group, group))
            least = 0x1p-9F * size;
    }
    about->gain = gain;
    about->least = least;
}

static void move_strip(void *argument, int64_t strip) {
    const transfer t = *(const transfer *)argument;
    strip_rows *about = (strip_rows *)(t.slice + t.p->strips_offset) + strip;
    if (t.packing) /* These hold for F16, and so for GGUF's F16 factors times small integers. */
        *about = (strip_rows){.gain = 0x1p23F, .least = 0x1p-24F};
    for (int64_t index = 2 * strip; index < min_i64(2 * strip + 2, t.p->panels); index++) {
        uint8_t *panel = t.slice + index * t.p->panel_bytes;
        if (t.packing)
            memset(panel, 0, t.p->panel_bytes);
        row_range rows = packing_rows(t.p, index);
        for (int lane = 0; lane < rows.count; lane++) {
            int64_t row = rows.first + lane, place = index % 2 * PANEL + lane;
            move_row(&t, row, lane, panel);
            if (t.packing) {
                about->scales[place] = matrix_outer_scale(t.matrix, row);
                bound_row(t.matrix, row, about);
                about->nonzero |= (uint32_t)is_nonzero(t.matrix, row, 0, t.p->k) << place;
            } else {
                t.matrix->row_scales[row] = about->scales[place];
            }
        }
    }
}

void cpu_pack(const cpu_packing *p, const nib_matrix *source, uint8_t *slice) {
    memset(slice + p->strips_offset, 0, p->slice_bytes - p->strips_offset);
    cpu_parallel(NULL, move_strip, &(transfer){p, source, slice, true}, ceil_div(p->panels, 2),
                 (double)(p->n * p->k));
    if (source->column_order)
        memcpy(slice + p->order_offset, source->column_order, p->k * sizeof(int32_t));
}

/* On one thread, since panels may share a scale. */
void cpu_unpack(const cpu_packing *p, const uint8_t *slice, const nib_matrix *to) {
    matrix_clear_padding(to);
    for (int64_t strip = 0; 2 * strip < p->panels; strip++)
        move_strip(&(transfer){p, to, (uint8_t *)slice, false}, strip);
}
