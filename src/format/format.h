/* The format table: what each format's elements and block scales are. */
#ifndef NIB_FORMAT_H
#define NIB_FORMAT_H

#include "nibble.h"

typedef enum element_kind {
    ELEMENT_FLOAT,
    ELEMENT_E2M1,
    ELEMENT_E4M3,
    ELEMENT_INT,
    ELEMENT_GGUF,
} element_kind;

/* SCALE_FLOAT formats take their group and scale type from the encoding, and may have neither.
 * SCALE_INLINE scales lie among the elements, so the encoding's group is 0. */
typedef enum scale_kind {
    SCALE_NONE,
    SCALE_E8M0,
    SCALE_E4M3,
    SCALE_FLOAT,
    SCALE_INLINE
} scale_kind;

typedef struct format_info {
    const char *name;
    element_kind element;
    int bits;
    scale_kind scale;
    int block;       /* columns in a block where the format fixes them, else 0 */
    int block_bytes; /* of a GGUF block, else 0 */
} format_info;

/* NULL for an unknown format. */
const format_info *format_get(nib_format format);

static inline bool format_is_float(nib_format format) {
    return format == NIB_F32 || format == NIB_BF16 || format == NIB_F16;
}

static inline bool format_is_gguf(nib_format format) {
    return format_get(format)->element == ELEMENT_GGUF;
}

/* The code of the value zero in a matrix with no zero points. */
int format_zero_code(nib_format format);

/* Whether the quantiser gives this encoding a row or tensor scale. */
bool encoding_needs_outer_scale(const nib_encoding *encoding);

/* NIB_OK, or NIB_ERROR_UNSUPPORTED with the reason. Both formats must be known. */
nib_status pair_check(nib_format weights, nib_format acts);

/* The same, with the limits that a pair puts on its complete encodings. */
nib_status pair_check_encodings(const nib_encoding *weights, const nib_encoding *acts);

bool format_is_activation(nib_format format);

#endif
