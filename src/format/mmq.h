/* The images that ggml's matrix kernels read. A record is a header of 16 bytes and then 128 bytes
 * of one row's elements. Records are ordered [bank][run of columns][row]. */
#ifndef NIB_MMQ_H
#define NIB_MMQ_H

#include "base/base.h"
#include "format/quantize.h"

/* Rows are padded with zero bytes to a multiple of MMQ_ROW_COLS. */
enum { MMQ_HEADER_BYTES = 16, MMQ_RECORD_BYTES = 144, MMQ_ROW_COLS = 512 };

typedef struct mmq_image {
    nib_mmq kind;
    uint8_t *data;
    int64_t bank_rows, cols;
} mmq_image;

static inline int mmq_record_cols(nib_mmq kind) { return kind == NIB_MMQ_MXFP4 ? 256 : 128; }

static inline int64_t mmq_row_records(nib_mmq kind, int64_t cols) {
    return round_up(cols, MMQ_ROW_COLS) / mmq_record_cols(kind);
}

static inline int64_t mmq_bytes(nib_mmq kind, int64_t rows, int64_t cols) {
    return rows * mmq_row_records(kind, cols) * MMQ_RECORD_BYTES;
}

/* Defines the bytes that every back end writes. `row` counts through all banks. */
void mmq_quantize_row(const value_source *source, const mmq_image *image, int64_t row);

#endif
