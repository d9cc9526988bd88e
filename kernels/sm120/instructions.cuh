// The one instruction of this generation that Hopper lacks.
#pragma once

#include "common/base.cuh"

#if OPERAND == OPERAND_MXFP8
#define SCALED_MMA                                                                                 \
    "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"
#elif X_GROUP == 32
#define SCALED_MMA "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0"
#else
#define SCALED_MMA                                                                                 \
    "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"
#endif

// With every selector zero, lanes 4g and 4g + 1 give the scales of A's rows g and g + 8, and lane
// 4g those of B's column g, each from the lowest byte up.
DEVICE void scaled_mma(float4 &c, const u32 a[4], const u32 b[2], u32 a_scales, u32 b_scales) {
    asm("mma.sync.aligned." SCALED_MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales),
          "r"(b_scales));
}
