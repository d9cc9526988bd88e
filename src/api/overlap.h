/* The memory that one call uses, listed so that an output which overlaps another array is refused.
 * The test is exact: arrays may interleave, as column slices of one buffer do. It reads no array.
 */
#ifndef NIB_OVERLAP_H
#define NIB_OVERLAP_H

#include "api/check.h"

typedef enum access_kind {
    READ,
    READ_IN_PLACE, /* a RESULT may be this very array, element for element */
    READ_FIRST,    /* it is done with before a RESULT is written, so they may overlap in any way */
    RESULT,
    WRITTEN, /* overlaps nothing */
} access_kind;

enum { MAX_AXES = 5, MAX_ARRAYS = 24 };

/* Runs of `bytes`, repeated along each axis. Axes that would only lengthen another are merged. */
typedef struct footprint {
    int64_t start, bytes;
    int64_t span; /* from the first byte to past the last */
    int axes;
    int64_t strides[MAX_AXES], extents[MAX_AXES];
} footprint;

typedef struct used_array {
    access_kind access;
    const char *owner, *field;
    footprint at;
} used_array;

/* Only `count` needs to start as 0. */
typedef struct memory_use {
    int count;
    used_array arrays[MAX_ARRAYS];
} memory_use;

/* Each of these skips an array that is NULL or empty. Strides are complete. */
void use_bytes(memory_use *use, access_kind access, const char *name, const void *data,
               size_t bytes);
void use_rows(memory_use *use, access_kind access, const char *name, const void *data,
              int64_t bytes, int64_t stride, int64_t rows);

/* `extents` go from columns to samples. */
void use_view(memory_use *use, access_kind access, const char *name, const nib_view *view,
              nib_format type, const int64_t extents[MAX_AXES]);

/* Its tensor scales and column order are only ever read. */
void use_matrix(memory_use *use, access_kind access, const char *owner, const nib_matrix *m);

nib_status check_overlaps(const memory_use *use);

/* For a call that reads one matrix and writes one array. */
nib_status check_apart_from(const char *owner, const nib_matrix *source, const char *name,
                            const void *output, size_t bytes);

#endif
