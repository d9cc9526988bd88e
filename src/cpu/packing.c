#include "cpu/packing.h"

#include "cpu/cpu.h"
#include "cpu/planes.h"
#include "format/codec.h"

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
    p.header_shift = header_shift_of(info->block       ? info->block
                                     : encoding->group ? encoding->group
                                                       : desc->k);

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

/* ---- Headers, floats and verbatim words are only moved, so one description serves both ways ----
 */

typedef struct transfer {
    const cpu_packing *p;
    const nib_matrix *matrix;
    uint8_t *slice;
    bool packing;
} transfer;

FOLDED void move(transfer t, void *packed, void *standard, size_t bytes) {
    memcpy(t.packing ? packed : standard, t.packing ? standard : packed, bytes);
}

FOLDED void move_gguf_headers(transfer t, int64_t row, int lane, uint8_t *header) {
    const cpu_packing p = *t.p;
    const gguf_layout *gguf = &FORMATS[p.form.format].gguf;
    int factors_at = gguf->factors_at, small_at = small_bytes_at(gguf), bytes = gguf->bytes;
    uint8_t *block = matrix_row(t.matrix, row);
    for (int64_t left = p.blocks >> p.header_shift; left; left--, block += bytes) {
        for (int i = 0; i < p.scale_fields; i++, header += 2 * PANEL)
            move(t, header + 2 * lane, block + factors_at + 2 * i, 2);
        for (int i = 0; i < p.byte_fields; i++, header += PANEL)
            move(t, header + lane, block + small_at + i, 1);
    }
}

FOLDED void move_scales(transfer t, int64_t row, int lane, int width, uint8_t *headers) {
    const cpu_packing p = *t.p;
    scale_row scales = matrix_scale_row(t.matrix, row);
    bool from_ggml =
        t.packing && t.matrix->scale_layout == NIB_SCALES_GGUF && p.form.format == NIB_NVFP4;
    uint8_t *first = headers + (p.shares_scales ? 0 : lane * width);
    for (int field = 0; field < p.scale_fields; field++) {
        uint8_t *packed = first + field * PANEL * width;
        for (int64_t block = field, end = matrix_scale_cols(t.matrix); block < end;
             block += p.scale_fields, packed += p.header_bytes) {
            move(t, packed, scale_in(scales, block), width);
            if (from_ggml)
                *packed = e4m3_from_ggml(*packed);
        }
    }
}

FOLDED void move_headers(transfer t, int64_t row, int lane, uint8_t *headers) {
    const cpu_packing *p = t.p;
    const nib_matrix *matrix = t.matrix;
    if (format_is_gguf(p->form.format))
        move_gguf_headers(t, row, lane, headers);
    else if (p->scale_width == 1)
        move_scales(t, row, lane, 1, headers);
    else if (p->scale_width == 2)
        move_scales(t, row, lane, 2, headers);
    else if (p->scale_width == 4)
        move_scales(t, row, lane, 4, headers);
    for (int64_t i = 0, count = matrix_zero_cols(matrix); i < count; i++)
        move(t, headers + i * p->header_bytes + PANEL * p->scale_width + 2 * lane,
             (uint8_t *)matrix->zero_points + row * matrix->zero_stride + 2 * i, 2);
}

FOLDED void move_floats(transfer t, int64_t row, int lane, uint8_t *codes) {
    uint8_t *values = matrix_row(t.matrix, row);
    bool in_pairs = t.p->form.format == NIB_BF16;
    for (int64_t col = 0, k = t.p->k; col < k; col++) {
        int64_t place =
            in_pairs ? 2 * (pair_of(col) * PANEL + lane) + half_of(col) : col * PANEL + lane;
        move(t, codes + 2 * place, values + 2 * col, 2);
    }
}

/* Moves the sign of column c of octet o to bit o of that column's nibble in the octet, so that one
 * shift finds all of an octet's. It swaps two pairs of bits of the position, and so undoes itself.
 */
static uint32_t interleave_signs(uint32_t word) {
    uint32_t swapped = (word >> 14 ^ word) & 0x0000CCCC;
    word ^= swapped ^ swapped << 14;
    swapped = (word >> 7 ^ word) & 0x00AA00AA;
    return word ^ swapped ^ swapped << 7;
}

FOLDED void move_words(transfer t, int64_t row, int lane, uint8_t *lines) {
    const gguf_layout *gguf = &FORMATS[t.p->form.format].gguf;
    uint8_t *block = matrix_row(t.matrix, row) + words_at(gguf);
    int bytes = gguf->bytes;
    unsigned first_signs = gguf->grid.signs.at / 32,
             sign_words = gguf->grid.signs.width == 8 ? 8 : 0;
    for (int64_t left = t.p->blocks >> t.p->header_shift; left; left--, block += bytes)
        for (int i = 0; i < bytes / 4; i++, lines += LINE) {
            uint8_t *packed = lines + 4 * lane, *standard = block + 4 * i;
            uint32_t word;
            memcpy(&word, t.packing ? standard : packed, sizeof word);
            if (i - first_signs < sign_words)
                word = interleave_signs(word);
            memcpy(t.packing ? packed : standard, &word, sizeof word);
        }
}

/* Headers go first, because writing a GGUF run keeps the scales that it finds. */
FOLDED void move_panel(transfer t, row_range rows, uint8_t *panel) {
    uint8_t *codes = panel + t.p->codes_offset;
    bool is_float = format_is_float(t.p->form.format);
    for (int lane = 0; lane < rows.count; lane++) {
        move_headers(t, rows.first + lane, lane, panel);
        if (is_float)
            move_floats(t, rows.first + lane, lane, codes);
        else if (t.p->form.is_verbatim)
            move_words(t, rows.first + lane, lane, codes);
    }
    if (is_float || t.p->form.is_verbatim)
        return;
    if (t.packing)
        pack_planes(t.p, t.matrix, rows, codes);
    else
        unpack_planes(t.p, t.matrix, rows, codes);
}

/* ---- Strips ---- */

static bool is_nonzero(const nib_matrix *matrix, int64_t row, int64_t col, int64_t count) {
    /* The codec decodes a GGUF type's columns a run at a time. */
    int step = format_is_gguf(matrix->encoding.format) ? BLOCK : 1;
    for (int64_t end = min_i64(col + count, matrix->cols); col < end; col += step) {
        double values[BLOCK];
        matrix_read(matrix, row, col, step, values);
        for (int i = 0; i < step; i++)
            if (values[i] != 0)
                return true;
    }
    return false;
}

/* Widens the strip's bounds. No element under a block scale is less than E4M3's least, 2^-9.
 * `is_covered` marks the scale bytes that the bounds are known to hold. */
static void bound_row(const nib_matrix *matrix, int64_t row, bool is_covered[256],
                      strip_rows *about) {
    float gain = about->gain, least = about->least;
    for (int64_t col = 0; matrix->encoding.format == NIB_BF16 && col < matrix->cols; col++) {
        float size = fabsf(float_load(matrix_row(matrix, row), col, NIB_BF16));
        gain = size > gain ? size : gain;
        least = size < least && size > 0 ? size : least;
    }
    int64_t group = matrix->encoding.group, blocks = matrix_scale_cols(matrix);
    scale_row scales = blocks ? matrix_scale_row(matrix, row) : (scale_row){0};
    for (int64_t block = 0; block < blocks; block++) {
        const uint8_t *code = scale_in(scales, block);
        if (scales.bytes == 1 && is_covered[*code])
            continue;
        float size = fabsf(matrix_block_scale(matrix, row, block));
        gain = size > gain ? size : gain;
        if (size < 0x1p9F * least && is_nonzero(matrix, row, block * group, group))
            least = 0x1p-9F * size;
        is_covered[*code] = !(size < 0x1p9F * least);
    }
    about->gain = gain;
    about->least = least;
}

static void pack_strip(void *argument, int64_t strip) {
    const transfer *job = argument;
    const transfer t = {job->p, job->matrix, job->slice, true};
    /* These hold for F16, and so for GGUF's F16 factors times small integers. */
    strip_rows about = {.gain = 0x1p23F, .least = 0x1p-24F};
    bool is_covered[256] = {0};
    for (int64_t index = 2 * strip; index < min_i64(2 * strip + 2, t.p->panels); index++) {
        uint8_t *panel = t.slice + index * t.p->panel_bytes;
        row_range rows = packing_rows(t.p, index);
        memset(panel, 0, t.p->panel_bytes);
        move_panel(t, rows, panel);
        for (int lane = 0; lane < rows.count; lane++) {
            int64_t row = rows.first + lane, place = index % 2 * PANEL + lane;
            about.scales[place] = matrix_outer_scale(t.matrix, row);
            bound_row(t.matrix, row, is_covered, &about);
            about.nonzero |= (uint32_t)is_nonzero(t.matrix, row, 0, t.p->k) << place;
        }
    }
    ((strip_rows *)(t.slice + t.p->strips_offset))[strip] = about;
}

void cpu_pack(const cpu_packing *p, const nib_matrix *source, const nib_threads *threads,
              uint8_t *slice) {
    nib_options options = {0};
    cpu_replace_threads(&options, threads);
    memset(slice + p->strips_offset, 0, p->slice_bytes - p->strips_offset);
    cpu_parallel(&options, pack_strip, &(transfer){p, source, slice}, ceil_div(p->panels, 2),
                 (double)p->slice_bytes);
    if (source->column_order)
        memcpy(slice + p->order_offset, source->column_order, p->k * sizeof(int32_t));
}

/* On one thread, since panels may share a scale. */
void cpu_unpack(const cpu_packing *p, const uint8_t *slice, const nib_matrix *to) {
    const strip_rows *strips = (const strip_rows *)(slice + p->strips_offset);
    matrix_clear_padding(to);
    for (int64_t index = 0; index < p->panels; index++) {
        row_range rows = packing_rows(p, index);
        move_panel((transfer){p, to}, rows, (uint8_t *)slice + index * p->panel_bytes);
        for (int lane = 0; lane < rows.count; lane++)
            to->row_scales[rows.first + lane] = strips[index / 2].scales[index % 2 * PANEL + lane];
    }
}
