/* A matrix in standard form as the tensors of a checkpoint. */
#include <stdlib.h>

#include "store.h"

enum { MOST_TENSORS = 7 };

static const stored_format formats[] = {
    {NIB_MXFP4, 4, 32, "mxfp4-pack-quantized", "group", "weight_packed", "U8", "U8", "torch.uint8"},
    {NIB_NVFP4, 4, 16, "nvfp4-pack-quantized", "tensor_group", "weight_packed", "U8", "F8_E4M3",
     "torch.float8_e4m3fn"},
    {NIB_MXFP8, 8, 32, "mxfp8-quantized", "group", "weight", "F8_E4M3", "U8", "torch.uint8"},
    {NIB_FP8, 8, 0, "float-quantized", "group", "weight", "F8_E4M3"},
    {NIB_INT2, 2, 0, "pack-quantized", "group", "weight_packed", "I32"},
    {NIB_INT3, 3, 0, "pack-quantized", "group", "weight_packed", "I32"},
    {NIB_INT4, 4, 0, "pack-quantized", "group", "weight_packed", "I32"},
    {NIB_INT8, 8, 0, "pack-quantized", "group", "weight_packed", "I32"},
};

const stored_format *stored_format_of(nib_format format) {
    for (int i = 0; i < NIB_COUNT(formats); i++)
        if (formats[i].format == format)
            return &formats[i];
    return NULL;
}

const stored_format *stored_format_named(const char *name) {
    for (int i = 0; i < NIB_COUNT(formats); i++)
        if (!strcmp(formats[i].name, name))
            return &formats[i];
    return NULL;
}

/* A tensor with no data yet. `cols` is 1 below rank 2, and so is `rows` for a scalar. */
static nib_status declare(nib_model *model, const char *name, const char *type_name, int32_t rank,
                          int64_t rows, int64_t cols, tensor **t) {
    const dtype_info *type = dtype_find(type_name);
    *t = &model->tensors[model->tensor_count++];
    **t = (tensor){.name = strdup(name),
                   .file = model->path,
                   .type = type,
                   .rank = rank,
                   .shape = {rank > 0 ? rows : 0, rank > 1 ? cols : 0},
                   .count = rows * cols,
                   .bytes = (size_t)(rows * cols * type->bits / 8)};
    return (*t)->name ? NIB_OK : OUT_OF_MEMORY();
}

/* Likewise, with zeroed data of its own. */
static nib_status add(nib_model *model, const char *name, const char *type_name, int32_t rank,
                      int64_t rows, int64_t cols, tensor **t) {
    NIB_TRY(declare(model, name, type_name, rank, rows, cols, t));
    (*t)->data = (*t)->owned = calloc((*t)->bytes, 1);
    return (*t)->owned ? NIB_OK : OUT_OF_MEMORY();
}

/* One of the matrix's own arrays, in place unless its rows lie apart. */
static nib_status add_rows(nib_model *model, const char *name, const char *type_name, int64_t rows,
                           int64_t row_bytes, const uint8_t *array, int64_t stride) {
    int64_t cols = row_bytes * 8 / dtype_find(type_name)->bits;
    tensor *t;
    if (!array || stride == row_bytes) {
        NIB_TRY(declare(model, name, type_name, 2, rows, cols, &t));
        t->data = array;
        return NIB_OK;
    }
    NIB_TRY(add(model, name, type_name, 2, rows, cols, &t));
    for (int64_t row = 0; row < rows; row++)
        memcpy(t->owned + row * row_bytes, array + row * stride, (size_t)row_bytes);
    return NIB_OK;
}

/* Each column goes back to its own place, and weight_g_idx says which group it is in. */
static nib_status add_group_index(nib_model *model, const nib_matrix *m) {
    tensor *t;
    NIB_TRY(add(model, "weight_g_idx", "I32", 1, m->cols, 1, &t));
    int32_t *groups = memset(t->owned, -1, t->bytes);
    for (int64_t j = 0; j < m->cols; j++) {
        int32_t column = m->column_order[j];
        if (column < 0 || column >= m->cols || groups[column] >= 0)
            return BAD_ARGUMENT("weights->column_order is no permutation");
        groups[column] = m->encoding.group ? (int32_t)(j / m->encoding.group) : 0;
    }
    return NIB_OK;
}

/* Rows of whole 32-bit words, in which even 8-bit codes count from -2^(bits-1). */
static nib_status add_integer_codes(nib_model *model, const nib_matrix *m, int bits) {
    int64_t words = ceil_div(m->cols * bits, 32);
    if (!m->data || (bits < 8 && !m->column_order && m->cols * bits % 32 == 0))
        return add_rows(model, "weight_packed", "I32", m->rows, 4 * words, m->data, m->data_stride);
    tensor *t;
    NIB_TRY(add(model, "weight_packed", "I32", 2, m->rows, words, &t));
    for (int64_t n = 0; n < m->rows; n++) {
        const uint8_t *row = (const uint8_t *)m->data + n * m->data_stride;
        for (int64_t j = 0; j < m->cols; j++)
            code_put(t->owned + n * 4 * words, 4, bits, m->column_order ? m->column_order[j] : j,
                     code_at(row, 4, bits, j) ^ (bits == 8 ? 0x80 : 0));
    }
    return NIB_OK;
}

/* Packed along N like codes. Zero points beyond the codes' range are stored as signed numbers. */
static nib_status add_zero_points(nib_model *model, const nib_matrix *m, int bits, int64_t groups) {
    int half = 1 << (bits - 1), middle = bits == 8 ? 0 : half;
    int64_t stride = m->zero_stride ? m->zero_stride / 2 : groups;
    bool packed = true;
    for (int64_t i = 0; i < m->rows * groups; i++) {
        int zero = m->zero_points[i / groups * stride + i % groups] - middle;
        packed &= zero >= -half && zero < half;
    }
    tensor *t;
    NIB_TRY(add(model, "weight_zero_point", packed ? "I32" : "I16", 2,
                packed ? ceil_div(m->rows * bits, 32) : m->rows, groups, &t));
    for (int64_t i = 0; i < m->rows * groups; i++) {
        int zero = m->zero_points[i / groups * stride + i % groups] - middle;
        if (packed)
            code_put(t->owned + i % groups * 4, 4 * groups, bits, i / groups, zero + half);
        else
            ((int16_t *)t->owned)[i] = (int16_t)zero;
    }
    return NIB_OK;
}

static nib_status add_integers(nib_model *model, const nib_matrix *m, int bits, int64_t groups) {
    tensor *shape;
    NIB_TRY(add(model, "weight_shape", "I64", 1, 2, 1, &shape));
    memcpy(shape->owned, (const int64_t[]){m->rows, m->cols}, shape->bytes);
    if (m->column_order)
        NIB_TRY(add_group_index(model, m));
    if (m->zero_points)
        NIB_TRY(add_zero_points(model, m, bits, groups));
    return add_integer_codes(model, m, bits);
}

static float outer_scale(const nib_matrix *m, int64_t row) {
    return (m->row_scales ? m->row_scales[row] : 1) * (m->tensor_scales ? m->tensor_scales[0] : 1);
}

/* The product of the row and tensor scales, as packing takes it. */
static nib_status add_outer_scale(nib_model *model, const nib_matrix *m, bool per_channel,
                                  bool reciprocal) {
    bool uniform = !per_channel;
    for (int64_t n = 1; n < m->rows; n++)
        uniform &= outer_scale(m, n) == outer_scale(m, 0);
    if (uniform && outer_scale(m, 0) == 1 && m->encoding.format != NIB_NVFP4)
        return NIB_OK;
    if (reciprocal && !uniform)
        return UNSUPPORTED("compressed-tensors' NVFP4 has one outer scale, but these rows differ");
    const char *name = per_channel  ? "weight_scale"
                       : reciprocal ? "weight_global_scale"
                                    : "weight_scale_2";
    tensor *t;
    int32_t rank = per_channel ? 2 : reciprocal || !uniform;
    NIB_TRY(add(model, name, "F32", rank, uniform ? 1 : m->rows, 1, &t));
    for (int64_t n = 0; n < t->count; n++)
        ((float *)t->owned)[n] = reciprocal ? 1 / outer_scale(m, n) : outer_scale(m, n);
    return NIB_OK;
}

/* Shapes do not tell GGUF's types apart, nor the bits in a very short row, nor a partial last group
 * from smaller groups that are all whole: 192 columns are 128 + 64, or 96 + 96. */
static bool shapes_tell_encoding(const nib_matrix *m, int64_t groups) {
    const nib_encoding *encoding = &m->encoding;
    const stored_format *how = stored_format_of(encoding->format);
    if (!how)
        return float_dtype(encoding->format) != NULL;
    if (integer_bits(encoding->format) && m->cols < 32)
        return false;
    return how->block || groups == 1 || m->cols % groups != 0 ||
           m->cols / groups == encoding->group || (encoding->group_rows > 1 && m->rows > 1);
}

nib_status store_matrix(nib_model *model, const nib_matrix *m, bool reciprocal) {
    const nib_encoding *encoding = &m->encoding;
    const stored_format *how = stored_format_of(encoding->format);
    nib_matrix row = {.size = sizeof row, .encoding = *encoding, .rows = 1, .cols = m->cols};
    size_t row_bytes, scale_bytes;
    NIB_TRY(nib_matrix_bytes(&row, &row_bytes, &scale_bytes));
    NIB_TRY(model_reserve_tensors(model, MOST_TENSORS));
    model->layers = calloc(1, sizeof(layer)); /* none, but they may be searched */
    CHECK_ALLOCATED(model->layers);
    int64_t groups = encoding->group ? ceil_div(m->cols, encoding->group) : 1;
    bool is_nvfp4 = encoding->format == NIB_NVFP4;

    if (integer_bits(encoding->format)) {
        NIB_TRY(add_integers(model, m, how->bits, groups));
    } else {
        const char *type_name = how ? how->codes_dtype : float_dtype(encoding->format);
        NIB_TRY(add_rows(model, how && (reciprocal || !is_nvfp4) ? how->codes : "weight",
                         type_name ? type_name : "U8", m->rows, (int64_t)row_bytes, m->data,
                         m->data_stride));
    }
    if (how && scale_bytes) {
        nib_format type = encoding->scale_type ? encoding->scale_type : NIB_F32;
        NIB_TRY(add_rows(model, "weight_scale", how->block ? how->scales_dtype : float_dtype(type),
                         ceil_div(m->rows, max_i64(encoding->group_rows, 1)), (int64_t)scale_bytes,
                         m->scales, m->scale_stride));
    }
    NIB_TRY(add_outer_scale(model, m, how && !scale_bytes, reciprocal && is_nvfp4));
    if (!shapes_tell_encoding(m, groups)) {
        tensor *t;
        NIB_TRY(add(model, "weight_encoding", "I32", 1, sizeof *encoding / 4, 1, &t));
        memcpy(t->owned, encoding, sizeof *encoding);
    }
    return model_sort_tensors(model);
}
