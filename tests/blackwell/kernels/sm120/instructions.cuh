// Stands in for block-scaled mma.sync, with every selector zero.
#pragma once

#include "model/numbers.cuh"

constexpr number_type ELEMENT = OPERAND == OPERAND_FP4 ? E2M1 : E4M3,
                      SCALE = X_GROUP == 32 ? UE8M0 : UE4M3;
constexpr int ELEMENT_BITS = ELEMENT == E2M1 ? 4 : 8, PER_REGISTER = 32 / ELEMENT_BITS;

// Hopper's integer instruction of the same shape has the same fragments.
DEVICE uint4 integer_mma(uint4 a, uint2 b) {
    uint4 d;
#if OPERAND == OPERAND_FP4
#define INTEGER_MMA "m16n8k64.row.col.s32.u4.u4.s32"
#else
#define INTEGER_MMA "m16n8k32.row.col.s32.u8.u8.s32"
#endif
    asm("mma.sync.aligned." INTEGER_MMA
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
        : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(0));
    return d;
}

// One element of D. `a` holds its row's two registers, in the four lanes of this lane's group.
MODEL float element_of(float c, uint2 a, uint2 b, u32 a_scales, u32 b_scales, u32 row_half,
                       u32 column, u32 integer_sum) {
    u32 group = threadIdx.x % 32 / 4;
    a_scales = __shfl_sync(~0u, a_scales, 4 * group + row_half);
    b_scales = __shfl_sync(~0u, b_scales, 4 * column);
    double sum = c;
    NO_UNROLL for (int holder = 0; holder < 8; holder++) {
        u32 x = __shfl_sync(~0u, holder < 4 ? a.x : a.y, 4 * group + holder % 4);
        u32 y = __shfl_sync(~0u, holder < 4 ? b.x : b.y, 4 * column + holder % 4);
        double products = 0;
        UNROLL for (int bit = 0; bit < 32; bit += ELEMENT_BITS) {
            u32 p = field(x, bit, ELEMENT_BITS), q = field(y, bit, ELEMENT_BITS);
            products += value_of(p, ELEMENT) * value_of(q, ELEMENT);
            integer_sum -= p * q;
        }
        int byte = holder * PER_REGISTER / X_GROUP;
        sum += products * value_of(field(a_scales, 8 * byte, 8), SCALE) *
               value_of(field(b_scales, 8 * byte, 8), SCALE);
    }
    REQUIRE(integer_sum == 0, "the integer mma.sync lays its fragments out differently");
    return __double2float_rz(sum);
}

MODEL float4 modelled_mma(float4 c, uint4 a, uint2 b, u32 a_scales, u32 b_scales) {
    __syncwarp();
    uint4 sums = integer_mma(a, b);
    u32 column = threadIdx.x % 4 * 2;
    return {element_of(c.x, {a.x, a.z}, b, a_scales, b_scales, 0, column, sums.x),
            element_of(c.y, {a.x, a.z}, b, a_scales, b_scales, 0, column + 1, sums.y),
            element_of(c.z, {a.y, a.w}, b, a_scales, b_scales, 1, column, sums.z),
            element_of(c.w, {a.y, a.w}, b, a_scales, b_scales, 1, column + 1, sums.w)};
}

DEVICE void scaled_mma(float4 &c, const u32 a[4], const u32 b[2], u32 a_scales, u32 b_scales) {
    c = modelled_mma(c, {a[0], a[1], a[2], a[3]}, {b[0], b[1]}, a_scales, b_scales);
}
