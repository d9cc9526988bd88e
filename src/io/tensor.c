/* Element types, reading single elements, and checks of a tensor's type and shape. */
#include <stdlib.h>

#include "format/codec.h"
#include "model.h"

static const dtype_info dtypes[] = {
    {"F32", 32, DTYPE_F32, NIB_F32},
    {"BF16", 16, DTYPE_BF16, NIB_BF16},
    {"F16", 16, DTYPE_F16, NIB_F16},
    {"F8_E4M3", 8, DTYPE_E4M3, NIB_FORMAT_NONE},
    {"F8_E8M0", 8, DTYPE_E8M0, NIB_FORMAT_NONE},
    {"F4", 4, DTYPE_F4, NIB_FORMAT_NONE},
    {"U8", 8, DTYPE_U8, NIB_FORMAT_NONE},
    {"I8", 8, DTYPE_I8, NIB_FORMAT_NONE},
    {"I32", 32, DTYPE_I32, NIB_FORMAT_NONE},
    {"I64", 64, DTYPE_I64, NIB_FORMAT_NONE},
    {.name = "BOOL", .bits = 8},
    {.name = "F6_E2M3", .bits = 6},
    {.name = "F6_E3M2", .bits = 6},
    {.name = "F8_E5M2", .bits = 8},
    {.name = "F8_E4M3FNUZ", .bits = 8},
    {.name = "F8_E5M2FNUZ", .bits = 8},
    {"I16", 16, DTYPE_I16, NIB_FORMAT_NONE},
    {.name = "U16", .bits = 16},
    {.name = "U32", .bits = 32},
    {.name = "U64", .bits = 64},
    {.name = "F64", .bits = 64},
    {.name = "C64", .bits = 64},
};

const dtype_info *dtype_find(const char *name) {
    for (int i = 0; i < NIB_COUNT(dtypes); i++)
        if (!strcmp(dtypes[i].name, name))
            return &dtypes[i];
    return NULL;
}

nib_status tensor_count_elements(tensor *t) {
    t->count = 1;
    int64_t extent = 64; /* leaves room for a size in bits, and ignores empty dimensions */
    for (int32_t i = 0; i < t->rank; i++) {
        if (__builtin_mul_overflow(extent, max_i64(t->shape[i], 1), &extent))
            return TENSOR_ERROR(t, "its shape is too large");
        t->count *= t->shape[i];
    }
    return NIB_OK;
}

static int compare_offsets(const void *left, const void *right) {
    const tensor *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->count > b->count) - (a->count < b->count);
}

void tensors_sort_by_offset(tensor *tensors, int64_t count) {
    qsort(tensors, (size_t)count, sizeof *tensors, compare_offsets);
}

float tensor_float(const tensor *t, int64_t index) {
    return tensor_is(t, DTYPES_EXPONENT) ? e8m0_decode(t->data[index])
                                         : float_load(t->data, index, t->type->format);
}

int64_t tensor_integer(const tensor *t, int64_t index) {
    int bits = t->type->bits;
    uint64_t stored = 0;
    memcpy(&stored, t->data + index * (bits / 8), (size_t)bits / 8);
    return (int64_t)(stored << (64 - bits)) >> (64 - bits);
}

nib_status tensor_expect_type(const tensor *t, unsigned types) {
    if (tensor_is(t, types))
        return NIB_OK;
    phrase allowed = {""};
    for (int i = 0; i < NIB_COUNT(dtypes); i++)
        if (dtypes[i].id & types)
            allowed =
                phrase_of("%s%s%s", allowed.text, *allowed.text ? " or " : "", dtypes[i].name);
    return TENSOR_ERROR(t, "its type is %s, but the layer needs %s", t->type->name, allowed.text);
}

static phrase spell_shape(int32_t rank, const int64_t *shape) {
    phrase result = {""};
    for (int32_t i = 0; i < rank; i++)
        result = phrase_of("%s%s%" PRId64, result.text, i ? ", " : "", shape[i]);
    return result;
}

nib_status tensor_expect_shape(const tensor *t, int32_t rank, const int64_t *shape) {
    if (t->rank == rank && !memcmp(t->shape, shape, (size_t)rank * sizeof *shape))
        return NIB_OK;
    return TENSOR_ERROR(t, "its shape is [%s], but the layer needs [%s]",
                        spell_shape(t->rank, t->shape).text, spell_shape(rank, shape).text);
}

nib_status tensor_expect_matrix(const tensor *t, unsigned types, int64_t rows, int64_t cols) {
    NIB_TRY(tensor_expect_type(t, types));
    return tensor_expect_shape(t, 2, (const int64_t[]){rows, cols});
}
