/* Checks of single values and of struct sizes. */
#include "api/check.h"

#include "tables/epilogue.h"

#include <math.h>

nib_status check_area(const char *what, int64_t rows, int64_t cols) {
    int64_t area;
    if (!__builtin_mul_overflow(rows, cols, &area) && area <= MAX_AREA)
        return NIB_OK;
    return BAD_ARGUMENT("%s is %" PRId64 " x %" PRId64 "; the product must be at most 2^48", what,
                        rows, cols);
}

nib_status check_struct_size(const char *name, const void *given, size_t oldest) {
    const size_t largest = 4096;
    NIB_TRY(check_given("", name, given));
    size_t size = *(const size_t *)given;
    if (size >= oldest && size <= largest)
        return NIB_OK;
    return BAD_ARGUMENT("%s->size is %zu; it must be the struct's sizeof, from %zu to %zu", name,
                        size, oldest, largest);
}

nib_status struct_read(const char *name, const void *given, size_t oldest, void *full,
                       size_t size) {
    NIB_TRY(check_struct_size(name, given, oldest));
    size_t given_size = *(const size_t *)given;
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i])
            return UNSUPPORTED("%s->size is %zu and its byte %zu is set, but Nibble " NIB_VERSION
                               " knows only the first %zu bytes",
                               name, given_size, i, size);
    struct_write(full, size, given, given_size);
    return NIB_OK;
}

nib_status check_float_type(const char *owner, const char *field, nib_format type) {
    if (format_is_float(type))
        return NIB_OK;
    const char *name = nib_format_name(type);
    return BAD_ARGUMENT("%s%s is %d (%s); it must be f32, bf16 or f16", owner, field, (int)type,
                        name ? name : "unknown");
}

nib_status complete_type(const char *owner, const char *field, nib_format *type, nib_format usual) {
    if (!*type)
        *type = usual;
    return check_float_type(owner, field, *type);
}

nib_status check_activation(const char *owner, nib_activation activation, float alpha, float limit,
                            nib_halves halves) {
    NIB_TRY(check_enum(owner, "activation", NAME_ACTIVATION, activation));
    const activation_info *row = &ACTIVATIONS[activation];
    if (row->gated != (halves != NIB_HALVES_NONE))
        return BAD_ARGUMENT(
            "activation is %s and halves is %s; a gated activation, such as swiglu, "
            "needs split or interleaved halves, and no other takes them",
            row->name, enum_name(NAME_HALVES, halves));
    if (row->gated ? alpha >= 0 && isfinite(alpha) && limit >= 0 : alpha == 0 && limit == 0)
        return NIB_OK;
    return BAD_ARGUMENT(
        "%sactivation_alpha is %g and %sactivation_limit is %g; for %s they must be %s", owner,
        alpha, owner, limit, row->name,
        row->gated ? "0 or positive, and alpha finite" : "0, as it is not gated");
}

nib_status check_buffer(const char *name, const void *buffer, const char *bytes_name, size_t bytes,
                        const char *query, size_t needed) {
    if (!needed)
        return NIB_OK;
    if (bytes < needed)
        return BAD_ARGUMENT("%s is %zu; it must be at least %zu, as %s gives", bytes_name, bytes,
                            needed, query);
    NIB_TRY(check_given("", name, buffer));
    return check_aligned("", name, buffer, VECTOR_ALIGNMENT);
}

nib_status complete_stride(const char *owner, const char *field, int64_t rows, int64_t least,
                           int64_t *stride) {
    if (!*stride)
        *stride = least;
    int64_t bytes;
    if (*stride >= least && !__builtin_mul_overflow(rows, *stride, &bytes) && bytes <= MAX_AREA)
        return NIB_OK;
    return BAD_ARGUMENT("%s%s is %" PRId64 "; it must be at least one row, %" PRId64
                        ", and %" PRId64 " rows may span at most 2^48 bytes",
                        owner, field, *stride, least, rows);
}

nib_status check_epsilon(float epsilon) {
    if (isfinite(epsilon) && epsilon >= 0)
        return NIB_OK;
    return BAD_ARGUMENT("desc->epsilon is %g; it must be finite, and 0 or more", epsilon);
}

nib_status check_multiple(const char *owner, const char *field, int64_t value, int unit) {
    if ((value & (unit - 1)) == 0)
        return NIB_OK;
    return BAD_ARGUMENT("%s%s is %" PRId64 "; it must be a multiple of %d", owner, field, value,
                        unit);
}
