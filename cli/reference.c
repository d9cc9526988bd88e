/* The float64 reference. It decodes the standard form itself, and shares no code with the library,
 * but only the values of ggml's grids. */
#include <math.h>

#include "product.h"
#include "tables/grids.h"

static uint32_t bits_at(const uint8_t *row, int bits, int64_t index) {
    uint64_t window = 0;
    int64_t first = index * bits;
    memcpy(&window, row + first / 8, (size_t)ceil_div(first % 8 + bits, 8));
    return (uint32_t)(window >> first % 8 & ((UINT64_C(1) << bits) - 1));
}

/* Sign, exponent and mantissa, with no code set aside for NaN or infinity. */
static double finite_float(uint32_t code, int exponent_bits, int mantissa_bits) {
    uint32_t one = 1U << mantissa_bits, mantissa = code & (one - 1);
    int exponent = (int)(code >> mantissa_bits & ((1U << exponent_bits) - 1));
    int unit = (exponent ? exponent : 1) - ((1 << (exponent_bits - 1)) - 1) - mantissa_bits;
    double magnitude = ldexp(exponent ? one + mantissa : mantissa, unit);
    return code >> (exponent_bits + mantissa_bits) ? -magnitude : magnitude;
}

static double e4m3(uint32_t code) { return (code & 0x7F) == 0x7F ? NAN : finite_float(code, 4, 3); }

static double float_at(const void *array, nib_format format, int64_t index) {
    int bits = 8 * (int)float_bytes(format), exponent_bits = format == NIB_F16 ? 5 : 8;
    uint32_t code = bits_at(array, bits, index);
    uint32_t special = ((1U << exponent_bits) - 1) << (bits - 1 - exponent_bits);
    return (code & special) == special
               ? NAN
               : finite_float(code, exponent_bits, bits - 1 - exponent_bits);
}

static double integer_at(const nib_matrix *matrix, int bits, int64_t row, int64_t col) {
    int code = (int)bits_at((const uint8_t *)matrix->data + row * matrix->data_stride, bits, col);
    int zero = bits == 8 ? 0 : 1 << (bits - 1);
    if (matrix->zero_points)
        zero = matrix->zero_points[row * matrix->zero_stride / 2 +
                                   (matrix->encoding.group ? col / matrix->encoding.group : 0)];
    return (bits == 8 && code > 127 ? code - 256 : code) - zero;
}

const gguf_block *gguf_block_of(nib_format format) {
    static const gguf_block blocks[] = {
        [NIB_Q8_1] = {32, 36, 0, 1},     [NIB_Q2_0] = {64, 18, 0, 1},
        [NIB_Q4_0] = {32, 18, 0, 1},     [NIB_Q5_0] = {32, 22, 0, 1},
        [NIB_Q8_0] = {32, 34, 0, 1},     [NIB_Q4_K] = {256, 144, 0, 2},
        [NIB_Q5_K] = {256, 176, 0, 2},   [NIB_Q6_K] = {256, 210, 208, 1},
        [NIB_IQ4_NL] = {32, 18, 0, 1},   [NIB_IQ4_XS] = {256, 136, 0, 1},
        [NIB_Q4_1] = {32, 20, 0, 2},     [NIB_Q5_1] = {32, 24, 0, 2},
        [NIB_Q2_K] = {256, 84, 80, 2},   [NIB_Q3_K] = {256, 110, 108, 1},
        [NIB_Q1_0] = {128, 18, 0, 1},    [NIB_TQ1_0] = {256, 54, 52, 1},
        [NIB_TQ2_0] = {256, 66, 64, 1},  [NIB_IQ1_S] = {256, 50, 0, 1},
        [NIB_IQ1_M] = {256, 56, 0, 0},   [NIB_IQ2_XXS] = {256, 66, 0, 1},
        [NIB_IQ2_XS] = {256, 74, 0, 1},  [NIB_IQ2_S] = {256, 82, 0, 1},
        [NIB_IQ3_XXS] = {256, 98, 0, 1}, [NIB_IQ3_S] = {256, 110, 0, 1},
    };
    return (int)format < COUNT(blocks) && blocks[format].cols ? &blocks[format] : NULL;
}

/* In each run of `span` elements, the first half are the low nibbles. */
static int split_nibble(const uint8_t *bytes, int span, int i) {
    return bytes[i / span * (span / 2) + i % (span / 2)] >> (i % span < span / 2 ? 0 : 4) & 15;
}

/* In each run of 128 elements, each 32 take two bits of the same 32 bytes. */
static int split_pair(const uint8_t *bytes, int i) {
    return bytes[i / 128 * 32 + i % 32] >> i / 32 % 4 * 2 & 3;
}

static double k_quant_at(const uint8_t *block, int code, int j) {
    const uint8_t *s = block + 4;
    int scale = j < 4 ? s[j] % 64 : s[j + 4] % 16 + 16 * (s[j - 4] / 64);
    int minimum = j < 4 ? s[j + 4] % 64 : s[j + 4] / 16 + 16 * (s[j] / 64);
    return float_at(block, NIB_F16, 0) * scale * code - float_at(block, NIB_F16, 1) * minimum;
}

static int trit_at(const uint8_t *block, int i) {
    int byte = i < 160 ? block[i % 32] : i < 240 ? block[32 + i % 16] : block[48 + i % 4];
    for (int skip = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4; skip; skip--)
        byte = byte * 3 % 256;
    return byte * 3 / 256;
}

/* An entry's even columns are in its low byte, and its odd ones in the other. */
static int rank_at(uint16_t entry, int columns, int i) {
    uint8_t byte = i % 2 ? entry >> 8 : entry;
    return (int)bits_at(&byte, 16 / columns, i % columns / 2);
}

static int sign_at(uint32_t bits, int i) { return bits >> i % 8 & 1 ? -1 : 1; }

/* From seven bits, to which an eighth gives even parity. */
static int even_sign_at(uint32_t bits, int i) {
    bits %= 128;
    return sign_at(bits + 128 * (__builtin_popcount(bits) % 2), i);
}

static double iq1_at(uint32_t index, uint32_t scale, uint32_t lowered, int i) {
    return (2 * scale + 1) * (rank_at(IQ1_S_GRID[index], 8, i) - 1 + (lowered ? -0.125 : 0.125));
}

static double iq1_m_at(const uint8_t *block, int i) {
    uint16_t d = 0;
    for (int part = 0; part < 4; part++)
        d |= block[49 + 2 * part] >> 4 << 4 * part;
    uint32_t high = bits_at(block + 32, 4, i / 8);
    return float_at(&d, NIB_F16, 0) * iq1_at(block[i / 8] + high % 8 * 256,
                                             bits_at(block + 48 + i / 64 * 2, 3, i / 16 % 4),
                                             high / 8, i);
}

static double iq2_at(uint16_t entry, uint32_t scale, int i) {
    static const int levels[] = {8, 25, 43};
    return (0.5 + scale) / 4 * levels[rank_at(entry, 8, i)];
}

/* Element `i` over d, for the types with a grid. `b` follows d. */
static double grid_value_at(nib_format format, const uint8_t *b, int i) {
    int j = i / 32, octet = i / 8;
    switch (format) {
    case NIB_IQ1_S: {
        const uint8_t *high = b + 32 + 2 * j;
        return iq1_at(b[octet] + 256 * bits_at(high, 3, octet % 4), bits_at(high, 3, 4),
                      high[1] >> 7, i);
    }
    case NIB_IQ2_XXS:
        return iq2_at(IQ2_XXS_GRID[b[8 * j + octet % 4]], b[8 * j + 7] >> 4, i) *
               even_sign_at(bits_at(b + 8 * j + 4, 7, octet % 4), i);
    case NIB_IQ2_XS:
        return iq2_at(IQ2_XS_GRID[bits_at(b, 16, octet) % 512], bits_at(b + 64, 4, i / 16), i) *
               even_sign_at(bits_at(b, 16, octet) / 512, i);
    case NIB_IQ2_S:
        return iq2_at(IQ2_S_GRID[b[octet] + 256 * bits_at(b + 64, 2, octet)],
                      bits_at(b + 72, 4, i / 16), i) *
               sign_at(b[32 + octet], i);
    case NIB_IQ3_XXS: {
        int rank = rank_at(IQ3_XXS_GRID[b[i / 4]], 4, i), scale = b[67 + 4 * j] >> 4;
        return (0.5 + scale) / 2 * (rank == 7 ? 62 : 4 + 8 * rank) *
               even_sign_at(bits_at(b + 64 + 4 * j, 7, octet % 4), i);
    }
    case NIB_IQ3_S:
        return (1.0 + 2 * bits_at(b + 104, 4, j)) * sign_at(b[72 + octet], i) *
               (1 + 2 * rank_at(IQ3_S_GRID[b[i / 4] + 256 * bits_at(b + 64, 1, i / 4)], 4, i));
    default:
        return NAN;
    }
}

/* Element `i` of a block, with its scales. */
static double gguf_value_at(nib_format format, const uint8_t *block, int i) {
    static const int levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
    double d = float_at(block, NIB_F16, gguf_block_of(format)->factors_at / 2);
    int j = i / 32;
    switch (format) {
    case NIB_Q2_0:
        return d * ((int)bits_at(block + 2, 2, i) - 1);
    case NIB_Q4_0:
        return d * (split_nibble(block + 2, 32, i) - 8);
    case NIB_Q5_0:
        return d * (split_nibble(block + 6, 32, i) + 16 * (int)bits_at(block + 2, 1, i) - 16);
    case NIB_Q4_1:
        return d * split_nibble(block + 4, 32, i) + float_at(block, NIB_F16, 1);
    case NIB_Q5_1:
        return d * (split_nibble(block + 8, 32, i) + 16 * (int)bits_at(block + 4, 1, i)) +
               float_at(block, NIB_F16, 1);
    case NIB_Q2_K:
        return d * (block[i / 16] & 15) * split_pair(block + 16, i) -
               float_at(block, NIB_F16, 41) * (block[i / 16] >> 4);
    case NIB_Q3_K:
        return d *
               (split_nibble(block + 96, 16, i / 16) +
                16 * (block[104 + i / 16 % 4] >> i / 64 * 2 & 3) - 32) *
               (split_pair(block + 32, i) - (block[i % 32] >> j & 1 ? 0 : 4));
    case NIB_Q4_K:
        return k_quant_at(block, split_nibble(block + 16, 64, i), j);
    case NIB_Q5_K:
        return k_quant_at(block,
                          split_nibble(block + 48, 64, i) + 16 * (block[16 + i % 32] >> j & 1), j);
    case NIB_Q6_K:
        return d * (int8_t)block[192 + i / 16] *
               (split_nibble(block, 128, i) + 16 * split_pair(block + 128, i) - 32);
    case NIB_IQ4_NL:
        return d * levels[split_nibble(block + 2, 32, i)];
    case NIB_IQ4_XS:
        return d * ((int)(bits_at(block + 4, 4, j) + 16 * bits_at(block + 2, 2, j)) - 32) *
               levels[split_nibble(block + 8, 32, i)];
    case NIB_Q8_0:
    case NIB_Q8_1:
        return d * (int8_t)block[(format == NIB_Q8_0 ? 2 : 4) + i];
    case NIB_Q1_0:
        return bits_at(block + 2, 1, i) ? d : -d;
    case NIB_TQ1_0:
        return d * (trit_at(block, i) - 1);
    case NIB_TQ2_0:
        return d * (split_pair(block, i) - 1);
    case NIB_IQ1_M:
        return iq1_m_at(block, i);
    default:
        return d * grid_value_at(format, block + 2, i);
    }
}

static double element_at(const nib_matrix *matrix, int64_t row, int64_t col) {
    const uint8_t *codes = (const uint8_t *)matrix->data + row * matrix->data_stride;
    const gguf_block *block = gguf_block_of(matrix->encoding.format);
    if (block)
        return gguf_value_at(matrix->encoding.format, codes + col / block->cols * block->bytes,
                             (int)(col % block->cols));
    switch (matrix->encoding.format) {
    case NIB_MXFP4:
    case NIB_NVFP4:
        return finite_float(bits_at(codes, 4, col), 2, 1);
    case NIB_MXFP8:
    case NIB_FP8:
        return e4m3(codes[col]);
    case NIB_INT2:
        return integer_at(matrix, 2, row, col);
    case NIB_INT3:
        return integer_at(matrix, 3, row, col);
    case NIB_INT4:
        return integer_at(matrix, 4, row, col);
    case NIB_INT8:
        return integer_at(matrix, 8, row, col);
    default:
        return float_at(codes, matrix->encoding.format, col);
    }
}

static bool has_float_scales(const nib_matrix *matrix) {
    nib_format format = matrix->encoding.format;
    return gguf_block_of(format) ||
           (matrix->scales && format != NIB_MXFP4 && format != NIB_MXFP8 && format != NIB_NVFP4);
}

static double block_scale_at(const nib_matrix *matrix, int64_t row, int64_t col) {
    const nib_encoding *encoding = &matrix->encoding;
    if (!matrix->scales)
        return 1;
    const uint8_t *scales =
        (const uint8_t *)matrix->scales +
        row / (encoding->group_rows ? encoding->group_rows : 1) * matrix->scale_stride;
    if (has_float_scales(matrix))
        return float_at(scales, encoding->scale_type ? encoding->scale_type : NIB_F32,
                        col / encoding->group);
    if (encoding->format == NIB_NVFP4)
        return e4m3(scales[col / 16]);
    return scales[col / 32] == 255 ? NAN : ldexp(1, scales[col / 32] - 127);
}

void reference_row(const nib_matrix *matrix, int64_t row, double *values) {
    double outer = matrix->row_scales ? matrix->row_scales[row] : 1;
    outer *= matrix->tensor_scales ? matrix->tensor_scales[0] : 1;
    for (int64_t col = 0; col < matrix->cols; col++)
        values[matrix->column_order ? matrix->column_order[col] : col] =
            element_at(matrix, row, col) * block_scale_at(matrix, row, col) * outer;
}

/* The bounds of docs/arithmetic.md. */
static double error_limit(const nib_plan *plan, const nib_matrix *weights, const nib_matrix *x) {
    if (!strcmp(plan->route, "fp8"))
        return 0x1p-8;
    double rounding = !strcmp(plan->route, "bf16")  ? 0x1p-8
                      : !strcmp(plan->route, "f16") ? 0x1p-11
                                                    : 0;
    return 0x1p-12 + rounding * (has_float_scales(weights) + has_float_scales(x));
}

/* What remains after the output's own rounding, as a share of sum |x * w|. */
static double element_error(const double *x, const double *w, int64_t k, double bias, double y,
                            nib_format out_type) {
    double sum = bias, magnitude = fabs(bias);
    for (int64_t i = 0; i < k; i++) {
        sum += x[i] * w[i];
        magnitude += fabs(x[i] * w[i]);
    }
    double rounding = out_type == NIB_BF16  ? 0x1p-8 * fabs(y)
                      : out_type == NIB_F16 ? 0x1p-11 * fabs(y) + 0x1p-25
                                            : 0x1p-24 * fabs(y);
    if (isnan(y) || isnan(sum))
        return isnan(y) && isnan(sum) ? 0 : INFINITY;
    double excess = fabs(y - sum) - rounding;
    return excess > 0 ? excess / magnitude : 0;
}

/* Sample `index` of `count`, spread evenly from the first to the last of `extent`. */
static int64_t sample_at(int64_t index, int64_t count, int64_t extent) {
    return count > 1 ? index * (extent - 1) / (count - 1) : 0;
}

verdict reference_check(const nib_layer *layer, const nib_matrix *x, const nib_plan *plan,
                        const void *y, nib_format out_type, int64_t samples) {
    int64_t m = x->rows, n = layer->weights->rows, k = x->cols;
    int64_t rows = samples && samples < m ? samples : m,
            cols = samples && samples < n ? samples : n;
    double *inputs = allocate((size_t)(rows * k), sizeof(double));
    double *weights = allocate((size_t)k, sizeof(double));
    for (int64_t i = 0; i < rows; i++)
        reference_row(x, sample_at(i, rows, m), inputs + i * k);

    verdict result = {.limit = error_limit(plan, layer->weights, x)};
    for (int64_t j = 0; j < cols; j++) {
        int64_t col = sample_at(j, cols, n);
        double bias = layer->bias ? float_at(layer->bias, layer->bias_type, col) : 0;
        reference_row(layer->weights, col, weights);
        for (int64_t i = 0; i < rows; i++) {
            int64_t row = sample_at(i, rows, m);
            double error = element_error(inputs + i * k, weights, k, bias,
                                         float_at(y, out_type, row * n + col), out_type);
            if (error > result.error)
                result = (verdict){.error = error, .limit = result.limit, .row = row, .col = col};
        }
    }
    free(inputs);
    free(weights);
    result.passed = result.error <= result.limit;
    return result;
}
