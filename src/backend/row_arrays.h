/* Activations as the arrays that have a part of each row, so that rows can move in any form. */
#ifndef NIB_ROW_ARRAYS_H
#define NIB_ROW_ARRAYS_H

#include "format/matrix.h"

/* `bytes` is a row's part, and 0 if there is no such array. */
typedef struct row_array {
    uint8_t *data;
    int64_t stride, bytes;
} row_array;

/* The first holds the elements. */
enum { ROW_ARRAYS = 4 };

/* Its scales are row-major. */
static inline void matrix_row_arrays(const nib_matrix *x, row_array arrays[ROW_ARRAYS]) {
    int64_t row_scale = x->row_scales ? sizeof(float) : 0;
    arrays[0] = (row_array){x->data, x->data_stride, matrix_row_bytes(x)};
    arrays[1] =
        (row_array){x->scales, x->scale_stride, matrix_scale_cols(x) * matrix_scale_bytes(x)};
    arrays[2] = (row_array){(uint8_t *)x->row_scales, row_scale, row_scale};
    arrays[3] = (row_array){0};
}

#endif
