/* Argument checks. An intake copies a caller's struct, checks it and fills in its defaults. */
#ifndef NIB_CHECK_H
#define NIB_CHECK_H

#include "base/base.h"
#include "base/float_mode.h"
#include "format/matrix.h"

#include <inttypes.h>

enum { MAX_EXPERTS = 1024, VECTOR_ALIGNMENT = 16 };
#define MAX_EXTENT ((int64_t)INT32_MAX)
#define MAX_K ((int64_t)1 << 30) /* kernels round it up in 32 bits */
/* Elements or bytes in one array. It keeps every size that follows from them within 64 bits. */
#define MAX_AREA ((int64_t)1 << 48)

/* Messages call an argument `owner` followed by `field`, such as "x->" and "rows". */

static inline nib_status check_integer(const char *owner, const char *field, int64_t value,
                                       int64_t least, int64_t most) {
    if (value >= least && value <= most)
        return NIB_OK;
    if (least == most)
        return BAD_ARGUMENT("%s%s is %" PRId64 "; it must be %" PRId64, owner, field, value, least);
    return BAD_ARGUMENT("%s%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, owner,
                        field, value, least, most);
}

static inline nib_status check_given(const char *owner, const char *field, const void *pointer) {
    return pointer ? NIB_OK : BAD_ARGUMENT("%s%s is NULL; it is required", owner, field);
}

/* NULL passes. */
static inline nib_status check_aligned(const char *owner, const char *field, const void *pointer,
                                       int alignment) {
    if (((uintptr_t)pointer & (alignment - 1)) == 0)
        return NIB_OK;
    return BAD_ARGUMENT("%s%s is %p; it must be aligned to %d bytes", owner, field, pointer,
                        alignment);
}

/* Makes a count of 0 the `usual`. */
static inline nib_status complete_count(const char *owner, const char *field, int32_t *count,
                                        int32_t usual, int32_t most) {
    NIB_TRY(check_integer(owner, field, *count, 0, most));
    if (!*count)
        *count = usual;
    return NIB_OK;
}

#define REQUIRE(pointer) NIB_TRY(check_given("", #pointer, pointer))

/* Opaque memory of `bytes`, where the function named `query` asks for `needed`. */
nib_status check_buffer(const char *name, const void *buffer, const char *bytes_name, size_t bytes,
                        const char *query, size_t needed);

/* Makes a stride of 0 the `least`. */
nib_status complete_stride(const char *owner, const char *field, int64_t rows, int64_t least,
                           int64_t *stride);

nib_status check_epsilon(float epsilon);

/* `unit` is a power of two. */
nib_status check_multiple(const char *owner, const char *field, int64_t value, int unit);

/* ---- Structs that start with their size ---- */

/* The size of a struct in the release where `field` was its last. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(__typeof__(((type *)0)->field)))

/* Checks a caller's struct against the size that it had when first published. */
nib_status check_struct_size(const char *name, const void *given, size_t oldest);

/* Fields that an older caller lacks are zero. A newer caller's extra fields must be zero. */
nib_status struct_read(const char *name, const void *given, size_t oldest, void *full, size_t size);

/* ---- Enums ---- */

typedef enum name_kind {
    NAME_FORMAT,
    NAME_TARGET,
    NAME_LAYOUT,
    NAME_KERNEL,
    NAME_CPU_LEVEL,
    NAME_SCALE_LAYOUT,
    NAME_HALVES,
    NAME_ACTIVATION,
    NAME_ROUNDING,
    NAME_SCORING,
    NAME_MMQ,
    NAME_MIXING,
    NAME_GATE,
} name_kind;

/* NULL for an unknown value. */
const char *enum_name(name_kind kind, int value);
nib_status check_enum(const char *owner, const char *field, name_kind kind, int value);
nib_status check_float_type(const char *owner, const char *field, nib_format type);
nib_status complete_type(const char *owner, const char *field, nib_format *type, nib_format usual);

/* A gated activation needs halves, and no other takes them, or an alpha or a limit. */
nib_status check_activation(const char *owner, nib_activation activation, float alpha, float limit,
                            nib_halves halves);

/* ---- Encodings and matrices ---- */

nib_status encoding_complete(const char *owner, nib_encoding *encoding);

/* The further limits on a complete encoding of activations. */
nib_status check_activation_encoding(const char *name, const nib_encoding *encoding);

nib_status check_same_encoding(const char *name, const nib_encoding *given,
                               const nib_encoding *expected);
nib_status check_whole_blocks(const char *owner, const char *field, int64_t cols,
                              nib_format format);
nib_status check_area(const char *what, int64_t rows, int64_t cols);

typedef struct matrix_name {
    const char *whole, *fields, *encoding;
} matrix_name;

#define MATRIX_NAME(name) (&(const matrix_name){name, name "->", name "->encoding."})

nib_status matrix_intake(const matrix_name *name, nib_target target, const nib_matrix *given,
                         nib_matrix *matrix);

/* Weights on the CPU may also be ggml's FP4 blocks. */
nib_status weights_matrix_intake(const matrix_name *name, nib_target target,
                                 const nib_matrix *given, nib_matrix *matrix);

nib_status check_matrix_shape(const matrix_name *name, const nib_matrix *matrix, int64_t rows,
                              int64_t cols);

/* What a GPU asks of a matrix that it reads or writes 16 bytes at a time. */
nib_status check_vector_access(const matrix_name *name, nib_target target,
                               const nib_matrix *matrix);

/* The outer scales of `x`, which is about to be quantised to `to`. */
nib_status check_unquantized_scales(const nib_matrix *x, const nib_encoding *to);

/* ---- Descriptors ---- */

nib_status weights_desc_intake(const nib_weights_desc *given, nib_weights_desc *desc);

/* `given` may be NULL. */
nib_status options_intake(const nib_weights_desc *desc, const nib_options *given,
                          nib_options *options);

nib_status check_m(const nib_weights_desc *desc, const nib_options *options, int64_t m);

#endif
