/* Checks of matrices in standard form, and the calls that need nothing else. */
#include "api/overlap.h"

/* All but the arrays. */
static nib_status matrix_shape_intake(const matrix_name *name, const nib_matrix *given,
                                      nib_matrix *matrix) {
    const char *owner = name->fields;
    NIB_TRY(struct_read(name->whole, given, SIZE_THROUGH(nib_matrix, slice_rows), matrix,
                        sizeof *matrix));
    NIB_TRY(encoding_complete(name->encoding, &matrix->encoding));
    NIB_TRY(check_integer(owner, "rows", matrix->rows, 0, MAX_EXTENT));
    NIB_TRY(check_integer(owner, "cols", matrix->cols, 0, MAX_EXTENT));
    NIB_TRY(check_area(name->whole, matrix->rows, matrix->cols));
    NIB_TRY(check_whole_blocks(owner, "cols", matrix->cols, matrix->encoding.format));
    nib_format format = matrix->encoding.format;
    if (matrix->scale_layout == NIB_SCALES_GGUF) {
        if (format_get(format)->element != ELEMENT_E2M1)
            return BAD_ARGUMENT("%sscale_layout is gguf with format %s; that layout is only for "
                                "mxfp4 and nvfp4",
                                owner, nib_format_name(format));
        NIB_TRY(check_multiple(owner, "cols", matrix->cols, matrix_planes(matrix).cols));
    } else if (matrix->scale_layout != NIB_SCALES_ROW_MAJOR) {
        NIB_TRY(check_enum(owner, "scale_layout", NAME_SCALE_LAYOUT, matrix->scale_layout));
        scale_kind scale = format_get(format)->scale;
        if (scale != SCALE_E8M0 && scale != SCALE_E4M3)
            return BAD_ARGUMENT("%sscale_layout is 128x4 with format %s; that layout is only for "
                                "MX and NVFP4 scales",
                                owner, nib_format_name(format));
        NIB_TRY(check_multiple(owner, "scale_stride", matrix->scale_stride, 4));
    }

    int64_t rows = matrix->rows;
    nib_matrix least = matrix_compact(&matrix->encoding, matrix->scale_layout, rows, matrix->cols);
    NIB_TRY(complete_stride(owner, "data_stride", rows, least.data_stride, &matrix->data_stride));
    NIB_TRY(
        complete_stride(owner, "scale_stride", rows, least.scale_stride, &matrix->scale_stride));
    NIB_TRY(complete_stride(owner, "zero_stride", rows, least.zero_stride, &matrix->zero_stride));
    return check_multiple(owner, "zero_stride", matrix->zero_stride, sizeof(int16_t));
}

static nib_status check_array(const char *owner, const char *field, const nib_matrix *matrix,
                              const void *array, bool encoded, int alignment) {
    if (array && !encoded)
        return BAD_ARGUMENT("%s%s is given, but this %s encoding has none; it must be NULL", owner,
                            field, nib_format_name(matrix->encoding.format));
    if (encoded && matrix->rows && matrix->cols)
        NIB_TRY(check_given(owner, field, array));
    return check_aligned(owner, field, array, alignment);
}

static nib_status complete_slices(const char *owner, nib_matrix *matrix) {
    NIB_TRY(complete_count(owner, "slices", &matrix->slices, 1, NIB_MAX_SLICES));
    if (!matrix->slice_rows) {
        if (matrix->slices == 1 || matrix->rows % matrix->slices == 0)
            return NIB_OK;
        return BAD_ARGUMENT("%sslices is %d; with no slice_rows it must divide the %" PRId64
                            " rows",
                            owner, matrix->slices, matrix->rows);
    }
    int64_t total = 0;
    for (int i = 0; i < matrix->slices; i++) {
        NIB_TRY(check_integer(owner, "slice_rows[i]", matrix->slice_rows[i], 0, matrix->rows));
        total += matrix->slice_rows[i];
    }
    return check_integer(owner, "slice_rows, summed,", total, matrix->rows, matrix->rows);
}

static nib_status check_arrays(const matrix_name *name, nib_target target, nib_matrix *matrix) {
    const char *owner = name->fields;
    const nib_encoding *encoding = &matrix->encoding;

    /* The CPU reads untyped arrays at any address, as a mapped file may hold them. */
    int element_bytes = 1, scale_bytes = 1;
    if (target != NIB_CPU) {
        const format_info *info = format_get(encoding->format);
        /* Every GGUF block holds F16 fields, and Q8_1's is read in words. */
        element_bytes = encoding->format == NIB_Q8_1 ? 4
                        : info->gguf.bytes           ? 2
                                                     : (int)ceil_div(info->bits, 8);
        scale_bytes = (int)max_i64(matrix_scale_bytes(matrix), 1);
    }
    NIB_TRY(check_array(owner, "data", matrix, matrix->data, true, element_bytes));
    NIB_TRY(check_multiple(owner, "data_stride", matrix->data_stride, element_bytes));
    bool has_scales = encoding->group && matrix->scale_layout != NIB_SCALES_GGUF;
    NIB_TRY(check_array(owner, "scales", matrix, matrix->scales, has_scales, scale_bytes));
    NIB_TRY(check_multiple(owner, "scale_stride", matrix->scale_stride, scale_bytes));
    NIB_TRY(check_array(owner, "zero_points", matrix, matrix->zero_points,
                        encoding->flags & NIB_HAS_ZERO_POINTS, sizeof(int16_t)));
    NIB_TRY(check_array(owner, "column_order", matrix, matrix->column_order,
                        encoding->flags & NIB_HAS_COLUMN_ORDER, sizeof(int32_t)));
    NIB_TRY(check_aligned(owner, "row_scales", matrix->row_scales, sizeof(float)));
    NIB_TRY(check_aligned(owner, "tensor_scales", matrix->tensor_scales, sizeof(float)));
    return complete_slices(owner, matrix);
}

nib_status matrix_intake(const matrix_name *name, nib_target target, const nib_matrix *given,
                         nib_matrix *matrix) {
    NIB_TRY(matrix_shape_intake(name, given, matrix));
    if (matrix->scale_layout == NIB_SCALES_GGUF)
        return UNSUPPORTED("%sscale_layout is gguf; that layout is only for weights on the cpu",
                           name->fields);
    return check_arrays(name, target, matrix);
}

nib_status weights_matrix_intake(const matrix_name *name, nib_target target,
                                 const nib_matrix *given, nib_matrix *matrix) {
    if (target != NIB_CPU)
        return matrix_intake(name, target, given, matrix);
    NIB_TRY(matrix_shape_intake(name, given, matrix));
    return check_arrays(name, target, matrix);
}

nib_status check_matrix_shape(const matrix_name *name, const nib_matrix *matrix, int64_t rows,
                              int64_t cols) {
    NIB_TRY(check_integer(name->fields, "rows", matrix->rows, rows, rows));
    return check_integer(name->fields, "cols", matrix->cols, cols, cols);
}

nib_status check_vector_access(const matrix_name *name, nib_target target,
                               const nib_matrix *matrix) {
    if (target == NIB_CPU || format_is_gguf(matrix->encoding.format))
        return NIB_OK;
    NIB_TRY(check_aligned(name->fields, "data", matrix->data, VECTOR_ALIGNMENT));
    if (matrix->rows <= 1 || matrix->cols % 32 != 0)
        return NIB_OK;
    return check_multiple(name->fields, "data_stride", matrix->data_stride, VECTOR_ALIGNMENT);
}

nib_status check_unquantized_scales(const nib_matrix *x, const nib_encoding *to) {
    if (x->row_scales)
        return BAD_ARGUMENT("x->row_scales is given; it must be NULL when x is to be quantised");
    if (x->tensor_scales && !encoding_needs_outer_scale(to))
        return BAD_ARGUMENT("x->tensor_scales is given, but %s with group %d has no outer scale to "
                            "quantise against; it must be NULL",
                            nib_format_name(to->format), to->group);
    return NIB_OK;
}

nib_status nib_matrix_bytes(const nib_matrix *matrix, size_t *data, size_t *scales) {
    nib_matrix shape;
    NIB_TRY(matrix_shape_intake(MATRIX_NAME("matrix"), matrix, &shape));
    if (data)
        *data = shape.rows * shape.data_stride;
    if (scales)
        *scales = matrix_scales_size(&shape);
    return NIB_OK;
}

nib_status nib_dequantize(const nib_matrix *matrix, float *values) {
    DEFAULT_FLOAT_MODE();
    nib_matrix source;
    NIB_TRY(weights_matrix_intake(MATRIX_NAME("matrix"), NIB_CPU, matrix, &source));
    if (!source.rows || !source.cols)
        return NIB_OK;
    REQUIRE(values);
    NIB_TRY(check_aligned("", "values", values, sizeof(float)));
    NIB_TRY(check_apart_from("matrix->", &source, "values", values, 4 * source.rows * source.cols));
    NIB_TRY(matrix_check_order(&source));
    matrix_dequantize(&source, values);
    return NIB_OK;
}
