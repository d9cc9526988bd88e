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

/* The usual scale leaves the lowest code unused, such as -8 in INT4. A search may use it. */
static int integer_encode(float value, float limit, bool searched) {
    float lowest = -limit - (searched ? 1.F : 0);
    return isnan(value) ? 0 : (int)rintf(value > limit ? limit : value < lowest ? lowest : value);
}

/* Writes values / divisor, or zeros if that is NaN. */
static void write_elements(const nib_matrix *to, int64_t row, int64_t col, int count,
                           const float *values, float divisor, bool searched) {
    const format_info *info = format_get(to->encoding.format);
    float limit = element_limit(info);
    uint8_t codes[CHUNK];
    for (int i = 0; i < count; i++) {
        float value = isnan(divisor) ? 0 : values[i] / divisor;
        codes[i] = info->element == ELEMENT_E2M1 ? (uint8_t)e2m1_encode(value)
                   : info->element == ELEMENT_E4M3
                       ? (uint8_t)e4m3_encode(value)
                       : (uint8_t)(integer_encode(value, limit, searched) + info->zero);
    }
    matrix_write_codes(to, row, col, count, codes);
}

/* ---- The search for a block's scale ---- */

/* Steps from the usual scale's code, which takes the largest element to about the format's limit.
 * A smaller scale clips that element to refine the rest. A larger one can suit E2M1, whose values
 * are 2 apart at the top: six steps of E4M3 take the largest element from 6 to below 4. */
static const int E4M3_STEPS[] = {-1, 1, -2, 2, 3, 4, 5, 6}, E8M0_STEPS[] = {-1, 1};

/* A float scale is also tried at 15/16, 14/16, and so on down to 6/16 of the usual one. */
enum { SIXTEENTHS = 16, FEWEST_SIXTEENTHS = 6 };

/* Sums of powers of a block's errors. */
typedef struct block_error {
    double squared, fourth;
} block_error;

/* The least squared error would clip the largest weights, which matter most to a model. So the
 * fourth power decides, among the scales whose squared error is no worse than the usual one's. */
static bool is_better(block_error error, block_error best, block_error usual) {
    return error.fourth < best.fourth && error.squared <= usual.squared;
}

static block_error add_errors(block_error sum, const format_info *info, const float *values,
                              int count, float divisor) {
    float limit = element_limit(info);
    for (int i = 0; i < count; i++) {
        float value = values[i] / divisor;
        float kept = info->element == ELEMENT_E2M1   ? e2m1_decode(e2m1_encode(value))
                     : info->element == ELEMENT_E4M3 ? e4m3_decode(e4m3_encode(value))
                                                     : (float)integer_encode(value, limit, true);
        double error = (double)(kept * divisor) - values[i];
        sum.squared += error * error;
        sum.fourth += error * error * (error * error);
    }
    return sum;
}

/* What a microscaled block's values are divided by. NaN if the block is to be blank. */
static float divisor_of(const format_info *info, uint32_t code, float outer) {
    if (info->scale == SCALE_E8M0)
        return e8m0_decode(code);
    float divisor = e4m3_decode(code) * outer;
    return divisor < FLT_MIN ? NAN : divisor;
}

static uint32_t search_code(const format_info *info, const float *values, uint32_t usual,
                            float outer) {
    bool is_e8m0 = info->scale == SCALE_E8M0;
    const int *steps = is_e8m0 ? E8M0_STEPS : E4M3_STEPS;
    int count = is_e8m0 ? NIB_COUNT(E8M0_STEPS) : NIB_COUNT(E4M3_STEPS);
    int nan_code = is_e8m0 ? E8M0_NAN : E4M3_NAN;
    float divisor = divisor_of(info, usual, outer);
    if (isnan(divisor))
        return usual;
    uint32_t best = usual;
    block_error first = add_errors((block_error){0}, info, values, info->block, divisor);
    block_error least = first;
    for (int i = 0; i < count; i++) {
        int code = (int)usual + steps[i];
        divisor = code < 0 || code >= nan_code ? NAN : divisor_of(info, (uint32_t)code, outer);
        if (isnan(divisor))
            continue;
        block_error error = add_errors((block_error){0}, info, values, info->block, divisor);
        if (is_better(error, least, first)) {
            least = error;
            best = (uint32_t)code;
        }
    }
    return best;
}

static float search_scale(const value_source *source, const nib_matrix *to, int64_t row,
                          int64_t rows, int64_t col, int count, float usual) {
    const format_info *info = format_get(to->encoding.format);
    float best = usual, values[CHUNK];
    block_error first = {0}, least = {0};
    for (int part = SIXTEENTHS; part >= FEWEST_SIXTEENTHS && !isnan(usual); part--) {
        float scale = float_round(usual * ((float)part / SIXTEENTHS), to->encoding.scale_type);
        if (scale < FLT_MIN)
            break;
        block_error error = {0};
        for (int64_t r = row; r < row + rows; r++) {
            source->read(source->context, r, col, count, values);
            error = add_errors(error, info, values, count, scale);
        }
        if (part == SIXTEENTHS)
            first = least = error;
        if (is_better(error, least, first)) {
            least = error;
            best = scale;
        }
    }
    return best;
}

/* ---- Rows ---- */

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
                                 const nib_quantizer_desc *desc, int64_t row) {
    const format_info *info = format_get(to->encoding.format);
    float limit = element_limit(info), values[CHUNK];
    float outer = info->scale == SCALE_E4M3 ? choose_outer_scale(source, to, row) : 1;
    for (int64_t col = 0; col < to->cols; col += info->block) {
        source->read(source->context, row, col, info->block, values);
        float amax = largest_magnitude(values, info->block, 0, false);
        uint32_t code = info->scale == SCALE_E8M0 ? e8m0_encode(amax, limit, desc->rounding)
                        : isfinite(amax)          ? e4m3_encode(amax / (limit * outer))
                                                  : E4M3_NAN;
        if (desc->scale_search)
            code = search_code(info, values, code, outer);
        *matrix_scale_at(to, row, col / info->block) = (uint8_t)code;
        float divisor = divisor_of(info, code, outer);
        write_elements(to, row, col, info->block, values, divisor, desc->scale_search);
    }
}

/* FP8 and integers with a float scale per block. */
static void quantize_grouped(const value_source *source, const nib_matrix *to, bool search,
                             int64_t row) {
    const nib_encoding *encoding = &to->encoding;
    int64_t rows = min_i64(encoding->group_rows, to->rows - row);
    float limit = element_limit(format_get(encoding->format)), values[CHUNK];
    for (int64_t col = 0; col < to->cols; col += encoding->group) {
        int count = (int)min_i64(encoding->group, to->cols - col);
        float amax = region_amax(source, row, rows, col, count, false);
        float scale = float_scale(amax, limit, encoding->scale_type);
        if (search)
            scale = search_scale(source, to, row, rows, col, count, scale);
        float_store(matrix_scale_at(to, row, col / encoding->group), 0, encoding->scale_type,
                    scale);
        for (int64_t r = row; r < row + rows; r++) {
            source->read(source->context, r, col, count, values);
            write_elements(to, r, col, count, values, scale, search);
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
            write_elements(to, row, col, count, values, scale, false);
    }
}

static void quantize_q8_1(const value_source *source, const nib_matrix *to, int64_t row) {
    float values[GGUF_RUN];
    for (int64_t block = 0; block < to->cols / GGUF_RUN; block++) {
        source->read(source->context, row, block * GGUF_RUN, GGUF_RUN, values);
        q8_1_encode(values, matrix_row(to, row) + block * format_get(NIB_Q8_1)->gguf.bytes);
    }
}

void quantize_rows(const value_source *source, const nib_matrix *to, const nib_quantizer_desc *desc,
                   int64_t row) {
    if (to->encoding.format == NIB_Q8_1)
        quantize_q8_1(source, to, row);
    else if (format_get(to->encoding.format)->block)
        quantize_microscaled(source, to, desc, row);
    else if (to->encoding.group)
        quantize_grouped(source, to, desc->scale_search, row);
    else
        quantize_whole_row(source, to, row);
}
