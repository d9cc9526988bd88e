/* Seeded random matrices in every encoding. */
#include <math.h>

#include "product.h"

/* SplitMix64. */
uint64_t random_bits(void) {
    static uint64_t state;
    uint64_t z = state += UINT64_C(0x9E3779B97F4A7C15);
    z = (z ^ z >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ z >> 27) * UINT64_C(0x94D049BB133111EB);
    return z ^ z >> 31;
}

static double random_unit(void) { return ((double)(random_bits() >> 12) + 0.5) * 0x1p-52; }

double random_normal(void) {
    double radius = sqrt(-2 * log(random_unit()));
    return radius * cos(2 * M_PI * random_unit());
}

/* A random mantissa, and an exponent from `least` to `least` + 3. */
static uint32_t float_code(nib_format format, int least, uint64_t bits) {
    int mantissa = format == NIB_F32 ? 23 : format == NIB_BF16 ? 7 : 10;
    int exponent = (format == NIB_F16 ? 15 : 127) + least + (int)(bits >> 32 & 3);
    return (uint32_t)exponent << mantissa | ((uint32_t)bits & ((1U << mantissa) - 1));
}

static void fill_floats(void *to, nib_format format, int64_t count, int least, bool signs) {
    int64_t width = float_bytes(format);
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = random_bits();
        uint32_t sign = signs ? (uint32_t)(bits >> 63) << (8 * width - 1) : 0;
        uint32_t code = float_code(format, least, bits) | sign;
        memcpy((char *)to + i * width, &code, (size_t)width);
    }
}

static void fill_codes(const nib_matrix *matrix) {
    nib_format format = matrix->encoding.format;
    if (format == NIB_F32 || format == NIB_BF16 || format == NIB_F16) {
        fill_floats(matrix->data, format, matrix->rows * matrix->cols, -3, true);
        return;
    }
    uint8_t *codes = matrix->data;
    uint64_t bits = 0;
    for (int64_t i = 0; i < matrix->rows * matrix->data_stride; i++) {
        bits = i % 8 ? bits >> 8 : random_bits();
        codes[i] = (uint8_t)bits;
        if ((format == NIB_FP8 || format == NIB_MXFP8) && (codes[i] & 0x7F) == 0x7F) /* NaN */
            codes[i]--;
    }
}

/* Scales are small enough that every decoded weight fits F16. */
static void fill_block_scales(const nib_matrix *matrix) {
    const nib_encoding *encoding = &matrix->encoding;
    size_t bytes;
    check(nib_matrix_bytes(matrix, NULL, &bytes));
    if (encoding->group) {
        nib_format type = encoding->scale_type ? encoding->scale_type : NIB_F32;
        fill_floats(matrix->scales, type, (int64_t)bytes / float_bytes(type), -5, false);
        return;
    }
    int least = encoding->format == NIB_NVFP4 ? 0x28 : encoding->format == NIB_MXFP4 ? 123 : 118;
    for (size_t i = 0; i < bytes; i++)
        ((uint8_t *)matrix->scales)[i] =
            (uint8_t)(least + random_bits() % (encoding->format == NIB_NVFP4 ? 32 : 4));
}

/* Whatever the other bytes are, values stay near 1. */
static void fill_gguf_scales(const nib_matrix *matrix, const gguf_block *block) {
    nib_format format = matrix->encoding.format;
    int least = block->cols == 256 ? -13 : -9;
    for (int64_t at = 0; at < matrix->rows * matrix->data_stride; at += block->bytes) {
        uint8_t *bytes = (uint8_t *)matrix->data + at;
        fill_floats(bytes + block->factors_at, NIB_F16, block->factors, least, format != NIB_Q8_1);
        if (format == NIB_IQ1_M) /* The last nibble has d's sign and the top of its exponent. */
            bytes[block->bytes - 1] &= 0x9F;
    }
}

static void add_zero_points(arena *host, nib_matrix *matrix) {
    nib_format format = matrix->encoding.format;
    int codes = format == NIB_INT8 ? 256 : format == NIB_INT4 ? 16 : format == NIB_INT3 ? 8 : 4;
    int64_t groups = matrix->encoding.group ? ceil_div(matrix->cols, matrix->encoding.group) : 1;
    matrix->zero_stride = groups * (int64_t)sizeof(int16_t);
    matrix->zero_points = arena_alloc(host, (size_t)(matrix->rows * matrix->zero_stride));
    for (int64_t i = 0; i < matrix->rows * groups; i++)
        matrix->zero_points[i] = (int16_t)((int)(random_bits() % codes) - (codes == 256 ? 128 : 0));
}

static void add_column_order(arena *host, nib_matrix *matrix) {
    int32_t *order = arena_alloc(host, (size_t)matrix->cols * sizeof *order);
    for (int32_t i = 0; i < matrix->cols; i++) {
        int32_t other = (int32_t)(random_bits() % ((uint64_t)i + 1));
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
    matrix->column_order = order;
}

nib_matrix random_matrix(arena *host, nib_encoding encoding, int64_t rows, int64_t cols) {
    nib_matrix matrix = {.encoding = encoding, .rows = rows, .cols = cols};
    allocate_matrix(host, &matrix);
    fill_codes(&matrix);
    if (gguf_block_of(encoding.format)) {
        fill_gguf_scales(&matrix, gguf_block_of(encoding.format));
        return matrix;
    }
    if (matrix.scales)
        fill_block_scales(&matrix);
    bool floats = matrix.data_stride >= 2 * cols;
    if (encoding.format == NIB_NVFP4 || (!matrix.scales && !floats)) {
        matrix.row_scales = arena_alloc(host, (size_t)rows * sizeof(float));
        fill_floats(matrix.row_scales, NIB_F32, rows, matrix.scales ? -3 : -7, false);
    }
    if (encoding.flags & NIB_HAS_ZERO_POINTS)
        add_zero_points(host, &matrix);
    if (encoding.flags & NIB_HAS_COLUMN_ORDER)
        add_column_order(host, &matrix);
    return matrix;
}
