#include "plan/prepared.h"

nib_matrix prepared_matrix_of(const nib_encoding *acts, int64_t rows, int64_t k, const void *memory,
                              int64_t *bytes) {
    nib_matrix x = matrix_compact(acts, NIB_SCALES_ROW_MAJOR, rows, k);
    x.data_stride = round_up(x.data_stride, 16);
    x.scale_stride = round_up(x.scale_stride, 16);
    int64_t scales = rows * x.data_stride, row_scales = scales + rows * x.scale_stride;
    *bytes = row_scales + round_up(4 * rows, 16);
    if (memory) {
        x.data = (void *)memory;
        x.scales = x.scale_stride ? (char *)memory + scales : NULL;
        x.row_scales =
            encoding_needs_outer_scale(acts) ? (float *)((char *)memory + row_scales) : NULL;
    }
    return x;
}
