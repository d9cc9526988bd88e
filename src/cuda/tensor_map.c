/* Descriptors for the tensor memory accelerator. */
#include <inttypes.h>

#include "base/phrase.h"
#include "cuda/driver.h"
#include "cuda/gpu.h"

enum { MAX_RANK = 5, SIZES = 4 };

/* The driver's code for each size that it takes. */
typedef struct size_code {
    int bytes, code;
} size_code;

static const size_code element_types[SIZES] = {
    {1, MAP_UINT8}, {2, MAP_UINT16}, {4, MAP_UINT32}, {8, MAP_UINT64}};
static const size_code swizzle_modes[SIZES] = {
    {0, MAP_SWIZZLE_NONE}, {32, MAP_SWIZZLE_32}, {64, MAP_SWIZZLE_64}, {128, MAP_SWIZZLE_128}};

static int code_of(const size_code table[SIZES], int bytes) {
    for (int i = 0; i < SIZES; i++)
        if (table[i].bytes == bytes)
            return table[i].code;
    return -1;
}

static nib_status refuse(const tensor_map_desc *desc, int result) {
    phrase axes = {""};
    for (int i = 0; i < desc->rank && i < MAX_RANK; i++)
        axes = phrase_of("%s, [extent %" PRIu64 " stride %" PRIu64 " box %" PRIu32 "]", axes.text,
                         desc->extent[i], i ? desc->stride[i] : (uint64_t)desc->element_bytes,
                         desc->box[i]);
    return driver_check(
        result, "encoding a tensor map (base %p, %d-byte elements, swizzle %d, rank %d%s)",
        desc->base, desc->element_bytes, desc->swizzle_bytes, desc->rank, axes.text);
}

nib_status tensor_map_encode(const tensor_map_desc *desc, void *map) {
    static const uint32_t steps[MAX_RANK] = {1, 1, 1, 1, 1};
    NIB_TRY(driver_load());
    int type = code_of(element_types, desc->element_bytes);
    int swizzle = code_of(swizzle_modes, desc->swizzle_bytes);
    if (type < 0 || swizzle < 0 || desc->rank < 1 || desc->rank > MAX_RANK)
        return refuse(desc, DRIVER_INVALID_VALUE);
    int result = driver.cuTensorMapEncodeTiled(
        map, type, (uint32_t)desc->rank, desc->base, desc->extent, desc->stride + 1, desc->box,
        steps, MAP_NO_INTERLEAVE, swizzle, MAP_PROMOTE_128, MAP_FILL_ZERO);
    return result ? refuse(desc, result) : NIB_OK;
}
