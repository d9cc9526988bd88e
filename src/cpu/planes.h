/* Codes, between the planes of a matrix and those of a panel (cpu/packing.h). */
#ifndef NIB_CPU_PLANES_H
#define NIB_CPU_PLANES_H

#include "cpu/packing.h"

/* `lines` are the panel's codes. Lanes past the last row are not written. */
void pack_planes(const cpu_packing *p, const nib_matrix *from, row_range rows, uint8_t *lines);

/* A GGUF block's scales must have been written already. */
void unpack_planes(const cpu_packing *p, const nib_matrix *to, row_range rows,
                   const uint8_t *lines);

#endif
