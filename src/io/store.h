/* The layouts that Nibble writes. scaled.c reads them back.
 *
 * They are compressed-tensors', and ModelOpt's for NVFP4. Two more tensors hold what those cannot:
 *   weight_scale_2   F32, a scalar or [N]: the outer scale of any format, as ModelOpt has for NVFP4
 *   weight_encoding  I32 [5]: the fields of nib_encoding, where shapes alone would not tell them
 */
#ifndef NIB_IO_STORE_H
#define NIB_IO_STORE_H

#include "layer.h"

typedef struct stored_format {
    nib_format format;
    int bits, block;                        /* a block of 0 leaves the group to the encoding */
    const char *name, *strategy;            /* as compressed-tensors' config spells them */
    const char *codes, *codes_dtype;        /* the tensor of elements */
    const char *scales_dtype, *torch_dtype; /* of block scales that are not floats */
} stored_format;

/* NULL for floats and for GGUF's blocks, which are stored as they are. */
const stored_format *stored_format_of(nib_format format);

/* By its name in a config, which the integers share. NULL for any other name. */
const stored_format *stored_format_named(const char *name);

/* NULL for a format that is no float. */
static inline const char *float_dtype(nib_format format) {
    return format == NIB_F32    ? "F32"
           : format == NIB_BF16 ? "BF16"
           : format == NIB_F16  ? "F16"
                                : NULL;
}

/* Appends the tensors of `matrix`, whose strides are filled in, to the model. */
nib_status store_matrix(nib_model *model, const nib_matrix *matrix, bool reciprocal);

/* NULL if memory ran out. */
json_t *store_config(const nib_stored_layer *layers, int64_t count, bool reciprocal);

#endif
