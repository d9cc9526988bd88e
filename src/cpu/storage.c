#include "cpu/cpu.h"

typedef struct offsets {
    int64_t scales, zero_points, column_order, row_scales, end;
} offsets;

static offsets offsets_of(const nib_matrix *shape) {
    bool ordered = shape->encoding.flags & NIB_HAS_COLUMN_ORDER;
    offsets at;
    at.scales = round_up(shape->rows * shape->data_stride, 16);
    at.zero_points = at.scales + round_up(matrix_scales_size(shape), 16);
    at.column_order = at.zero_points + round_up(shape->rows * shape->zero_stride, 16);
    at.row_scales = at.column_order + (ordered ? round_up(4 * shape->cols, 16) : 0);
    at.end = at.row_scales + round_up(4 * shape->rows, 16);
    return at;
}

size_t cpu_stored_bytes(const nib_encoding *encoding, int64_t rows, int64_t cols) {
    nib_matrix shape = matrix_compact(encoding, NIB_SCALES_ROW_MAJOR, rows, cols);
    return offsets_of(&shape).end;
}

nib_matrix cpu_stored_matrix(const nib_encoding *encoding, int64_t rows, int64_t cols,
                             const void *memory) {
    nib_matrix matrix = matrix_compact(encoding, NIB_SCALES_ROW_MAJOR, rows, cols);
    offsets at = offsets_of(&matrix);
    char *base = (char *)memory;
    matrix.data = base;
    if (encoding->group)
        matrix.scales = base + at.scales;
    if (encoding->flags & NIB_HAS_ZERO_POINTS)
        matrix.zero_points = (int16_t *)(base + at.zero_points);
    if (encoding->flags & NIB_HAS_COLUMN_ORDER)
        matrix.column_order = (int32_t *)(base + at.column_order);
    matrix.row_scales = (float *)(base + at.row_scales);
    return matrix;
}
