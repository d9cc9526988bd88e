#include "format/matrix.h"

#include "base/base.h"
#include "format/codec.h"
#include "format/gguf.h"

#include <inttypes.h>
#include <stdlib.h>

code_planes matrix_planes(const nib_matrix *matrix) {
    const format_info *info = format_get(matrix->encoding.format);
    if (info->gguf.bytes)
        return (code_planes){info->block, info->gguf.bytes, info->gguf.codes};
    if (matrix->scale_layout == NIB_SCALES_GGUF) /* A block starts with its scales. */
        return info->scale == SCALE_E8M0 ? (code_planes){32, 17, {{1, 4, 16}}}
                                         : (code_planes){64, 36, {{4, 4, 8}}};
    int width = info->element == ELEMENT_FLOAT ? 0 : info->bits;
    return (code_planes){32, 4 * info->bits, {{0, width, 1}}};
}

int64_t matrix_row_bytes(const nib_matrix *matrix) {
    code_planes planes = matrix_planes(matrix);
    return ceil_div(matrix->cols * planes.bytes, planes.cols);
}

int matrix_scale_bytes(const nib_matrix *matrix) {
    const nib_encoding *encoding = &matrix->encoding;
    if (!encoding->group)
        return 0;
    bool is_float = format_get(encoding->format)->scale == SCALE_FLOAT;
    return is_float ? format_get(encoding->scale_type)->bits / 8 : 1;
}

int64_t matrix_scale_rows(const nib_matrix *matrix) {
    return matrix->encoding.group ? ceil_div(matrix->rows, matrix->encoding.group_rows) : 0;
}

int64_t matrix_scale_cols(const nib_matrix *matrix) {
    return matrix->encoding.group ? ceil_div(matrix->cols, matrix->encoding.group) : 0;
}

int64_t matrix_zero_cols(const nib_matrix *matrix) {
    if (!(matrix->encoding.flags & NIB_HAS_ZERO_POINTS))
        return 0;
    return matrix->encoding.group ? matrix_scale_cols(matrix) : 1;
}

int64_t matrix_scales_size(const nib_matrix *matrix) {
    int64_t rows = matrix->scale_layout == NIB_SCALES_GGUF ? 0 : matrix_scale_rows(matrix);
    bool tiled = matrix->scale_layout == NIB_SCALES_128X4;
    return (tiled ? round_up(rows, 128) : rows) * matrix->scale_stride;
}

nib_matrix matrix_compact(const nib_encoding *encoding, nib_scale_layout scale_layout, int64_t rows,
                          int64_t cols) {
    nib_matrix matrix = {.size = sizeof matrix,
                         .encoding = *encoding,
                         .scale_layout = scale_layout,
                         .rows = rows,
                         .cols = cols,
                         .slices = 1};
    matrix.data_stride = matrix_row_bytes(&matrix);
    matrix.scale_stride = matrix_scale_cols(&matrix) * matrix_scale_bytes(&matrix);
    if (scale_layout == NIB_SCALES_128X4)
        matrix.scale_stride = round_up(matrix.scale_stride, 4);
    matrix.zero_stride = matrix_zero_cols(&matrix) * (int64_t)sizeof(int16_t);
    return matrix;
}

scale_row matrix_scale_row(const nib_matrix *matrix, int64_t row) {
    uint8_t *scales = matrix->scales;
    if (matrix->scale_layout == NIB_SCALES_128X4) {
        scales += row / 128 * 128 * matrix->scale_stride + 16 * (row % 32) + 4 * (row % 128 / 32);
        return (scale_row){scales, 1, 2, 512};
    }
    if (matrix->scale_layout == NIB_SCALES_GGUF)
        return (scale_row){matrix_row(matrix, row), 1, matrix->encoding.format == NIB_NVFP4 ? 2 : 0,
                           matrix_planes(matrix).bytes};
    int64_t index = matrix->encoding.group_rows > 1 ? row / matrix->encoding.group_rows : row;
    int bytes = matrix_scale_bytes(matrix);
    return (scale_row){scales + index * matrix->scale_stride, bytes, 0, bytes};
}

static int16_t *zero_points_of(const nib_matrix *matrix, int64_t row) {
    return matrix->zero_points + row * (matrix->zero_stride / (int64_t)sizeof(int16_t));
}

float matrix_tensor_scale(const nib_matrix *matrix, int64_t row) {
    if (!matrix->tensor_scales)
        return 1;
    if (!matrix->slice_rows)
        return matrix->tensor_scales[row / (matrix->rows / matrix->slices)];
    int slice = 0;
    while (row >= matrix->slice_rows[slice])
        row -= matrix->slice_rows[slice++];
    return matrix->tensor_scales[slice];
}

float matrix_outer_scale(const nib_matrix *matrix, int64_t row) {
    return (matrix->row_scales ? matrix->row_scales[row] : 1) * matrix_tensor_scale(matrix, row);
}

float matrix_block_scale(const nib_matrix *matrix, int64_t row, int64_t block) {
    scale_kind kind = FORMATS[matrix->encoding.format].scale;
    if (!matrix->encoding.group)
        return 1;
    const uint8_t *scale = matrix_scale_at(matrix, row, block);
    if (kind == SCALE_FLOAT)
        return float_load(scale, 0, matrix->encoding.scale_type);
    if (kind == SCALE_E8M0)
        return e8m0_decode(*scale);
    return e4m3_decode(matrix->scale_layout == NIB_SCALES_GGUF ? e4m3_from_ggml(*scale) : *scale);
}

/* Touches no byte past the element's own. */
static inline int read_code(const uint8_t *data, uint64_t col, unsigned bits) {
    uint64_t bit = col * bits;
    unsigned window = data[bit / 8];
    if (8 % bits != 0 && bit % 8 + bits > 8)
        window |= (unsigned)data[bit / 8 + 1] << 8;
    return (int)(window >> (bit % 8) & ((1U << bits) - 1));
}

/* Elements that share a scale and a zero point. The common widths have loops of their own. */
static void read_block(const uint8_t *data, nib_format format, int64_t col, int count, int zero,
                       double scale, double *values) {
#define READ(element)                                                                              \
    do {                                                                                           \
        for (int64_t i = col; i < col + count; i++)                                                \
            values[i - col] = scale * (element);                                                   \
    } while (0)

    const format_info *info = &FORMATS[format];
    if (info->element == ELEMENT_FLOAT)
        READ(float_load(data, i, format));
    else if (info->element == ELEMENT_E2M1)
        READ(e2m1_decode(read_code(data, i, 4)));
    else if (info->element == ELEMENT_E4M3)
        READ(e4m3_decode(data[i]));
    else if (info->bits == 8)
        READ((int8_t)data[i] - zero);
    else if (info->bits == 4)
        READ(read_code(data, i, 4) - zero);
    else
        READ(read_code(data, i, info->bits) - zero);
#undef READ
}

/* The block that holds a column, and where its code lies there. */
static uint8_t *find_code(const nib_matrix *matrix, int64_t row, int64_t col, block_field *field) {
    code_planes planes = matrix_planes(matrix);
    *field = array_field(planes.codes, col % planes.cols);
    return matrix_row(matrix, row) + col / planes.cols * planes.bytes;
}

static double read_gguf_fp4(const nib_matrix *matrix, int64_t row, int64_t col) {
    block_field field;
    const uint8_t *block = find_code(matrix, row, col, &field);
    return (double)matrix_block_scale(matrix, row, col / matrix->encoding.group) *
           e2m1_decode(read_field(block, field));
}

void matrix_read(const nib_matrix *matrix, int64_t row, int64_t col, int count, double *values) {
    nib_format format = matrix->encoding.format;
    if (format_is_gguf(format)) {
        gguf_decode(format, matrix_row(matrix, row), col, count, values);
        return;
    }
    if (matrix->scale_layout == NIB_SCALES_GGUF) {
        for (int i = 0; i < count; i++)
            values[i] = read_gguf_fp4(matrix, row, col + i);
        return;
    }
    int default_zero = format_get(format)->zero;
    int64_t group = matrix->encoding.group ? matrix->encoding.group : matrix->cols;
    int64_t end = col + count;
    for (int64_t block = col / group; col < end; block++) {
        int length = (int)(min_i64(end, (block + 1) * group) - col);
        int zero = matrix->zero_points ? zero_points_of(matrix, row)[block] : default_zero;
        read_block(matrix_row(matrix, row), format, col, length, zero,
                   matrix_block_scale(matrix, row, block), values);
        col += length;
        values += length;
    }
}

void matrix_write_codes(const nib_matrix *matrix, int64_t row, int64_t col, int count,
                        const uint8_t *codes) {
    if (matrix->scale_layout == NIB_SCALES_GGUF) {
        for (int i = 0; i < count; i++) {
            block_field field;
            uint8_t *block = find_code(matrix, row, col + i, &field);
            write_field(block, field, codes[i]);
        }
        return;
    }
    int bits = format_get(matrix->encoding.format)->bits;
    uint8_t *out = matrix_row(matrix, row) + col * bits / 8;
    unsigned window = 0;
    int held = 0;
    for (int i = 0; i < count; i++) {
        window |= (unsigned)codes[i] << held;
        held += bits;
        if (held >= 8) {
            *out++ = (uint8_t)window;
            window >>= 8;
            held -= 8;
        }
    }
    if (held)
        *out = (uint8_t)window;
}

void matrix_clear_padding(const nib_matrix *matrix) {
    if (matrix->scale_layout == NIB_SCALES_128X4)
        memset(matrix->scales, 0, matrix_scales_size(matrix));
}

int32_t matrix_range(const nib_matrix *matrix) {
    const format_info *info = format_get(matrix->encoding.format);
    if (info->scale != SCALE_E8M0)
        return 0;
    code_planes planes = matrix_planes(matrix);
    unsigned magnitudes = info->bits == 4 ? 0x77 : 0x7F;
    int64_t range = 0, blocks = matrix_scale_cols(matrix);
    for (int64_t row = 0; row < matrix->rows; row++) {
        int64_t least = E8M0_NAN, most = 0;
        scale_row scales = matrix_scale_row(matrix, row);
        for (int64_t block = 0; block < blocks; block++) {
            uint8_t any = 0, scale = *scale_in(scales, block);
            if (least <= scale && scale <= most)
                continue;
            const uint8_t *data = matrix_row(matrix, row) + block * planes.bytes;
            for (int i = planes.codes.low.at; i < planes.bytes; i++)
                any |= data[i];
            if (any & magnitudes && scale != E8M0_NAN) {
                least = min_i64(least, scale);
                most = max_i64(most, scale);
            }
        }
        range = max_i64(range, most - least);
    }
    return (int32_t)range;
}

nib_status matrix_check_order(const nib_matrix *matrix) {
    const int32_t *order = matrix->column_order;
    if (!order)
        return NIB_OK;
    bool *seen = calloc(matrix->cols, sizeof *seen);
    CHECK_ALLOCATED(seen);
    int64_t j = 0;
    for (; j < matrix->cols && order[j] >= 0 && order[j] < matrix->cols && !seen[order[j]]; j++)
        seen[order[j]] = true;
    free(seen);
    if (j == matrix->cols)
        return NIB_OK;
    return BAD_ARGUMENT("column_order[%" PRId64 "] is %d; column_order must be a permutation of 0 "
                        "to %" PRId64,
                        j, order[j], matrix->cols - 1);
}

void matrix_dequantize(const nib_matrix *matrix, float *values) {
    enum { CHUNK = 256 };
    const int32_t *order = matrix->column_order;
    for (int64_t row = 0; row < matrix->rows; row++, values += matrix->cols) {
        double outer = matrix_outer_scale(matrix, row), chunk[CHUNK];
        for (int64_t col = 0; col < matrix->cols; col += CHUNK) {
            int count = (int)min_i64(CHUNK, matrix->cols - col);
            matrix_read(matrix, row, col, count, chunk);
            for (int i = 0; i < count; i++)
                values[order ? order[col + i] : col + i] = (float)(chunk[i] * outer);
        }
    }
}
