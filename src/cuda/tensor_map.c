/* Descriptors for the tensor memory accelerator. */
#include <inttypes.h>

#include "base/phrase.h"
#include "cuda/driver.h"
#include "cuda/gpu.h"

enum { MAX_RANK = 5 };

static int element_type(int bytes) {
    switch (bytes) {
    case 1:
        return MAP_UINT8;
    case 2:
        return MAP_UINT16;
    case 4:
        return MAP_UINT32;
    case 8:
        return MAP_UINT64;
    default:
        return -1;
    }
}

static int swizzle_mode(int bytes) {
    switch (bytes) {
    case 0:
        return MAP_SWIZZLE_NONE;
    case 32:
        return MAP_SWIZZLE_32;
    case 64:
        return MAP_SWIZZLE_64;
    case 128:
        return MAP_SWIZZLE_128;
    default:
        return -1;
    }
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
    int type = element_type(desc->element_bytes), swizzle = swizzle_mode(desc->swizzle_bytes);
    if (type < 0 || swizzle < 0 || desc->rank < 1 || desc->rank > MAX_RANK)
        return refuse(desc, DRIVER_INVALID_VALUE);
    int result = driver.cuTensorMapEncodeTiled(
        map, type, (uint32_t)desc->rank, desc->base, desc->extent, desc->stride + 1, desc->box,
        steps, MAP_NO_INTERLEAVE, swizzle, MAP_PROMOTE_128, MAP_FILL_ZERO);
    return result ? refuse(desc, result) : NIB_OK;
}
