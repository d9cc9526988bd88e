/* The format table: what each format's elements and block scales are. */
#ifndef NIB_FORMAT_H
#define NIB_FORMAT_H

#include "nibble.h"

typedef enum element_kind { ELEMENT_FLOAT, ELEMENT_E2M1, ELEMENT_E4M3, ELEMENT_INT } element_kind;

/* SCALE_FLOAT formats take their group and scale type from the encoding, and may have neither. */
typedef enum scale_kind { SCALE_NONE, SCALE_E8M0, SCALE_E4M3, SCALE_FLOAT } scale_kind;

typedef struct format_info {
    const char *name;
    element_kind element;
    int bits;
    scale_kind scale;
    int block; /* columns per scale where the format fixes it, else 0 */
} format_info;

/* NULL for an unknown format. */
const format_info *format_get(nib_format format);

#endif
