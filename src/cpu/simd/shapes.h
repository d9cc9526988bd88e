/* What a kernel is compiled for, and how it comes to be compiled for each row of the format table.
 */
#ifndef NIB_SIMD_SHAPES_H
#define NIB_SIMD_SHAPES_H

#include "cpu/simd/vector.h"

typedef struct kernel_shape {
    cpu_route route;
    weight_form form;
    bool for_tiles;
} kernel_shape;

/* One vector's share of a strip. */
typedef struct panel_lanes {
    const uint8_t *panel;
    int lane;
} panel_lanes;

INLINE panel_lanes lanes_of(const weight_strip *w, int vector) {
    return (panel_lanes){w->panels[vector * LANES / PANEL], vector * LANES % PANEL};
}

INLINE const format_info *row_of(kernel_shape shape) { return &FORMATS[shape.form.format]; }
INLINE int part_words(kernel_shape shape) { return block_words(shape.route) / shape.form.parts; }

/* Whether decoding gives all lanes one zero, which saves each row of a tile a multiplication. */
INLINE bool has_common_zero(kernel_shape shape) {
    return shape.for_tiles && HAS_VNNI && shape.form.has_offsets &&
           shape.form.code_bits == SMALL_CODE_BITS && shape.form.parts == 1;
}

/* Whether tiles multiply whole bytes' magnitudes by X, with its bits flipped where a weight is
 * negative. That takes one product of bytes in place of two. A flipped element is -x - 1, so a
 * part starts from the sum of those weights' magnitudes. */
INLINE bool flips_input(kernel_shape shape) {
    return LANES == 8 && shape.route == ROUTE_INT8 && shape.form.code_bits == 8 &&
           !shape.form.has_offsets && shape.form.parts == 1;
}

/* Defines `work##_of[format](w, route, ...)`, which calls `work(shape, w, ...)` with a constant
 * shape. The preprocessor cannot count the table's rows, so it makes a function for each of 64
 * numbers, in octal. Those that are no format of weights are empty. Verbatim weights are costly to
 * compile, so they have only the int8 shape, whatever the route. */
#define FOR_EACH_FORMAT(work, parameters, ...)                                                     \
    FOR_64(FORMAT_KERNEL, work, parameters, __VA_ARGS__)                                           \
    static __typeof__(work##_000) *const work##_of[] = {FOR_64(KERNEL_NAME, work, 0)}
_Static_assert(NIB_COUNT(FORMATS) <= 64, "FOR_EACH_FORMAT needs more numbers");

/* clang-format off */
#define FOR_8(X, n, ...) \
    X(n##0, __VA_ARGS__) X(n##1, __VA_ARGS__) X(n##2, __VA_ARGS__) X(n##3, __VA_ARGS__) \
    X(n##4, __VA_ARGS__) X(n##5, __VA_ARGS__) X(n##6, __VA_ARGS__) X(n##7, __VA_ARGS__)
#define FOR_64(X, ...) \
    FOR_8(X, 00, __VA_ARGS__) FOR_8(X, 01, __VA_ARGS__) FOR_8(X, 02, __VA_ARGS__) \
    FOR_8(X, 03, __VA_ARGS__) FOR_8(X, 04, __VA_ARGS__) FOR_8(X, 05, __VA_ARGS__) \
    FOR_8(X, 06, __VA_ARGS__) FOR_8(X, 07, __VA_ARGS__)
/* clang-format on */

#define KERNEL_NAME(number, work, ...) work##_##number,
/* The first test is a constant expression, so spare numbers are dropped before any inlining. */
#define FORMAT_KERNEL(number, work, parameters, ...)                                               \
    static TARGET void work##_##number parameters {                                                \
        if ((number) >= NIB_COUNT(FORMATS))                                                        \
            return;                                                                                \
        const nib_format format = (number) % NIB_COUNT(FORMATS);                                   \
        if (FORMATS[format].element == ELEMENT_INT && w->packing->form.has_offsets)                \
            ON_ROUTE(work, true, __VA_ARGS__);                                                     \
        else if (FORMATS[format].gguf.grid.kind || FORMATS[format].gguf.has_trits)                 \
            work((kernel_shape){ROUTE_INT8, form_of(format, false)}, w, __VA_ARGS__);              \
        else if (FORMATS[format].takes)                                                            \
            ON_ROUTE(work, false, __VA_ARGS__);                                                    \
    }
#define ON_ROUTE(work, zero_points, ...)                                                           \
    (HAS_INT8 && FORMATS[format].takes & X_Q8_1 && route == ROUTE_INT8                             \
         ? work((kernel_shape){ROUTE_INT8, form_of(format, zero_points)}, w, __VA_ARGS__)          \
     : HAS_BF16 && FORMATS[format].takes & X_BF16 && route == ROUTE_BF16                           \
         ? work((kernel_shape){ROUTE_BF16, form_of(format, zero_points)}, w, __VA_ARGS__)          \
         : work((kernel_shape){ROUTE_F32, form_of(format, zero_points)}, w, __VA_ARGS__))

#endif
