/* Row layouts, and the shape of Y for a complete descriptor. */
#ifndef NIB_SHAPE_H
#define NIB_SHAPE_H

#include "nibble.h"

static const char *const LAYOUT_NAMES[] = {"dense", "indexed", "contiguous", "masked"};

static inline int64_t output_cols(const nib_weights_desc *desc) {
    return desc->halves ? desc->n / 2 : desc->n;
}

static inline int64_t output_rows(const nib_weights_desc *desc, nib_layout layout, int64_t m) {
    return layout == NIB_MASKED ? desc->experts * m : m;
}

#endif
