/* Matrices in standard form. Every encoding here is complete, with its defaults filled in. */
#ifndef NIB_MATRIX_H
#define NIB_MATRIX_H

#include "format/format.h"

/* ---- Sizes, which read no array ---- */

/* Of one row's elements. */
int64_t matrix_row_bytes(const nib_matrix *matrix);

/* Of one block scale, and how many there are. All are 0 with no block scales. */
int matrix_scale_bytes(const nib_matrix *matrix);
int64_t matrix_scale_rows(const nib_matrix *matrix);
int64_t matrix_scale_cols(const nib_matrix *matrix);

/* Zero points in one row. */
int64_t matrix_zero_cols(const nib_matrix *matrix);

/* Of the whole array of block scales, with its stride and padding. */
int64_t matrix_scales_size(const nib_matrix *matrix);

/* Where codes lie: a row is blocks of `cols` columns and `bytes` bytes. The last block of a plain
 * stream may be partial. Floats, and GGUF types with no planes, have no `codes`. */
typedef struct code_planes {
    int cols, bytes;
    block_array codes;
} code_planes;

code_planes matrix_planes(const nib_matrix *matrix);

/* A matrix with adjacent rows and no arrays yet. */
nib_matrix matrix_compact(const nib_encoding *encoding, nib_scale_layout scale_layout, int64_t rows,
                          int64_t cols);

/* ---- Host memory. Columns are counted as stored, whatever the column order. ---- */

static inline uint8_t *matrix_row(const nib_matrix *matrix, int64_t row) {
    return (uint8_t *)matrix->data + row * matrix->data_stride;
}

/* A row's block scales, of `bytes` each. Runs of 2^shift are adjacent, and are `stride` apart. */
typedef struct scale_row {
    uint8_t *first;
    int bytes, shift;
    int64_t stride;
} scale_row;

scale_row matrix_scale_row(const nib_matrix *matrix, int64_t row);

static inline uint8_t *scale_in(scale_row row, int64_t block) {
    return row.first + (block >> row.shift) * row.stride +
           (block & ((1 << row.shift) - 1)) * row.bytes;
}

/* Where the scale of a row's block lies. */
static inline uint8_t *matrix_scale_at(const nib_matrix *matrix, int64_t row, int64_t block) {
    return scale_in(matrix_scale_row(matrix, row), block);
}

/* ggml's E4M3 has no sign, and reads the code of NaN as zero. */
static inline uint8_t e4m3_from_ggml(uint8_t code) { return code == 0x7F ? 0 : code & 0x7F; }

/* Each is 1 where the matrix has none. */
float matrix_block_scale(const nib_matrix *matrix, int64_t row, int64_t block);
float matrix_tensor_scale(const nib_matrix *matrix, int64_t row);

/* The row scale times the tensor scale. */
float matrix_outer_scale(const nib_matrix *matrix, int64_t row);

/* (element - zero point) * block scale. A double holds every such product exactly. */
void matrix_read(const nib_matrix *matrix, int64_t row, int64_t col, int count, double *values);

/* Stores one code of up to 8 bits per element. `col` is a multiple of 8. */
void matrix_write_codes(const nib_matrix *matrix, int64_t row, int64_t col, int count,
                        const uint8_t *codes);

/* Zeroes the scales of a tiled matrix, so that its padding is defined. */
void matrix_clear_padding(const nib_matrix *matrix);

/* The widest spread of E8M0 scales in a row, leaving out blocks of zeros and NaN. */
int32_t matrix_range(const nib_matrix *matrix);

/* Fails unless the column order, if there is one, is a permutation. */
nib_status matrix_check_order(const nib_matrix *matrix);

void matrix_dequantize(const nib_matrix *matrix, float *values);

#endif
