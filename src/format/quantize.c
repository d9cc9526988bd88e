#include "format/quantize.h"

#include "base/base.h"
#include "format/codec.h"
#include "format/gguf.h"

#include <float.h>

/* No block is longer, and a row with no blocks is read in pieces of this length. */
enum { CHUNK = 128 };

static float element_limit(const format_info *info) {
    if (info->element == ELEMENT_INT)
        return (float)((1 << (info->bits - 1)) - 1);
    return info->element == ELEMENT_E2M1 ? 6 : 448;
}

/* The bits of magnitudes are ordered as their values are, with NaN above Inf. */
static float largest_magnitude(const float *values, int count, float so_far, bool finite_only) {
    uint32_t largest = float_bits(so_far), last = finite_only ? float_bits(FLT_MAX) : UINT32_MAX;
    for (int i = 0; i < count; i++) {
        uint32_t bits = float_bits(fabsf(values[i]));
        largest = bits > largest && bits <= last ? bits : largest;
    }
    return bits_float(largest);
}

static float region_amax(const value_source *source, int64_t row, int64_t rows, int64_t col,
                         int64_t cols, bool finite_only) {
    float amax = 0, values[CHUNK];
    for (int64_t r = row; r < row + rows; r++)
        for (int64_t done = 0; done < cols; done += CHUNK) {
            int count = (int)min_i64(CHUNK, cols - done);
            source->read(source->context, r, col + done, count, values);
            amax = largest_magnitude(values, count, amax, finite_only);
        }
    return amax;
}

static float float_scale(float amax, float limit, nib_format type) {
    if (!isfinite(amax))
        return NAN;
    float scale = amax / limit;
    if (scale < FLT_MIN)
        return 1;
    /* An F16 scale that rounded to zero would lose the block. */
    scale = float_round(scale, type);
    return scale > 0 ? scale : f16_decode(1);
}

static int integer_encode(float value, float limit) {
    return isnan(value) ? 0 : (int)rintf(value > limit ? limit : value < -limit ? -limit : value);
}

/* Writes values / divisor, or zeros if `blank`. */
static void write_elements(const nib_matrix *to, int64_t row, int64_t col, int count,
                           const float *values, float divisor, bool blank) {
    const format_info *info = format_get(to->encoding.format);
    int zero = format_get(to->encoding.format)->zero;
    float limit = element_limit(info);
    uint8_t codes[CHUNK];
    for (int i = 0; i < count; i++) {
        float value = blank ? 0 : values[i] / divisor;
        codes[i] = info->element == ELEMENT_E2M1   ? (uint8_t)e2m1_encode(value)
                   : info->element == ELEMENT_E4M3 ? (uint8_t)e4m3_encode(value)
                                                   : (uint8_t)(integer_encode(value, limit) + zero);
    }
    matrix_write_codes(to, row, col, count, codes);
}

/* The caller's tensor scale, or else the row's own, which is stored. */
static float choose_outer_scale(const value_source *source, const nib_matrix *to, int64_t row) {
    if (to->tensor_scales)
        return matrix_tensor_scale(to, row);
    const format_info *info = format_get(to->encoding.format);
    bool has_blocks = info->scale == SCALE_E4M3;
    float amax = region_amax(source, row, 1, 0, to->cols, has_blocks);
    to->row_scales[row] =
        float_scale(amax, element_limit(info) * (has_blocks ? 448.F : 1), NIB_F32);
    return to->row_scales[row];
}

/* MX and NVFP4: one byte of scale per block. */
static void quantize_microscaled(const value_source *source, const nib_matrix *to,
                                 nib_rounding rounding, int64_t row) {
    const format_info *info = format_get(to->encoding.format);
    float limit = element_limit(info), values[CHUNK];
    float outer = info->scale == SCALE_E4M3 ? choose_outer_scale(source, to, row) : 1;
    for (int64_t col = 0; col < to->cols; col += info->block) {
        source->read(source->context, row, col, info->block, values);
        float amax = largest_magnitude(values, info->block, 0, false), divisor;
        uint8_t *scale = matrix_scale_at(to, row, col / info->block);
        if (info->scale == SCALE_E8M0) {
            *scale = (uint8_t)e8m0_encode(amax, limit, rounding);
            divisor = e8m0_decode(*scale);
        } else {
            *scale = isfinite(amax) ? (uint8_t)e4m3_encode(amax / (limit * outer)) : E4M3_NAN;
            divisor = e4m3_decode(*scale) * outer;
            divisor = divisor < FLT_MIN ? NAN : divisor;
        }
        write_elements(to, row, col, info->block, values, divisor, isnan(divisor));
    }
}

/* FP8 and integers with a float scale per block. */
static void quantize_grouped(const value_source *source, const nib_matrix *to, int64_t row) {
    const nib_encoding *encoding = &to->encoding;
    int64_t rows = min_i64(encoding->group_rows, to->rows - row);
    float limit = element_limit(format_get(encoding->format)), values[CHUNK];
    for (int64_t col = 0; col < to->cols; col += encoding->group) {
        int count = (int)min_i64(encoding->group, to->cols - col);
        float amax = region_amax(source, row, rows, col, count, false);
        float scale = float_scale(amax, limit, encoding->scale_type);
        float_store(matrix_scale_at(to, row, col / encoding->group), 0, encoding->scale_type,
                    scale);
        for (int64_t r = row; r < row + rows; r++) {
            source->read(source->context, r, col, count, values);
            write_elements(to, r, col, count, values, scale, isnan(scale));
        }
    }
}

/* FP8 and integers with only an outer scale, and the 16-bit types. */
static void quantize_whole_row(const value_source *source, const nib_matrix *to, int64_t row) {
    nib_format format = to->encoding.format;
    float scale = format_is_float(format) ? 1 : choose_outer_scale(source, to, row), values[CHUNK];
    for (int64_t col = 0; col < to->cols; col += CHUNK) {
        int count = (int)min_i64(CHUNK, to->cols - col);
        source->read(source->context, row, col, count, values);
        if (format_is_float(format))
            for (int i = 0; i < count; i++)
                float_store(matrix_row(to, row), col + i, format, values[i]);
        else
            write_elements(to, row, col, count, values, scale, isnan(scale));
    }
}

static void quantize_q8_1(const value_source *source, const nib_matrix *to, int64_t row) {
    float values[GGUF_RUN];
    for (int64_t block = 0; block < to->cols / GGUF_RUN; block++) {
        source->read(source->context, row, block * GGUF_RUN, GGUF_RUN, values);
        q8_1_encode(values, matrix_row(to, row) + block * format_get(NIB_Q8_1)->gguf.bytes);
    }
}

void quantize_rows(const value_source *source, const nib_matrix *to, nib_rounding rounding,
                   int64_t row) {
    if (to->encoding.format == NIB_Q8_1)
        quantize_q8_1(source, to, row);
    else if (format_get(to->encoding.format)->block)
        quantize_microscaled(source, to, rounding, row);
    else if (to->encoding.group)
        quantize_grouped(source, to, row);
    else
        quantize_whole_row(source, to, row);
}
