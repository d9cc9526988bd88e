// The model's own reading of the number formats, from their definitions.
#pragma once

#include "common/base.cuh"

// A broken rule stops the kernel, and the driver prints it.
#define REQUIRE(condition, rule) assert((condition) && "The model objects: " rule)
#define MODEL static __device__ __noinline__

enum number_type { F16, BF16, E4M3, E5M2, E2M1, UE8M0, UE4M3 };

DEVICE double two_to(int power) { return __longlong_as_double((i64)(power + 1023) << 52); }
DEVICE double not_a_number() { return __longlong_as_double(-1); }

DEVICE int bits_of(number_type type) { return type <= BF16 ? 16 : type == E2M1 ? 4 : 8; }

DEVICE double value_of(u32 code, number_type type) {
    if (type == UE8M0)
        return code == 255 ? not_a_number() : two_to((int)code - 127);
    int mantissa_bits = type == F16    ? 10
                        : type == BF16 ? 7
                        : type == E5M2 ? 2
                        : type == E2M1 ? 1
                                       : 3;
    int exponent_bits = bits_of(type) - 1 - mantissa_bits, bias = (1 << exponent_bits - 1) - 1;
    int mantissa = code % (1 << mantissa_bits),
        exponent = (code >> mantissa_bits) % (1 << exponent_bits);
    double sign = code >> bits_of(type) - 1 ? -1 : 1;
    bool top = exponent == 2 * bias + 1;
    if (type == UE4M3 && sign < 0)
        return not_a_number(); // the hardware's answer is not documented
    if (top && (type == E4M3 || type == UE4M3) && mantissa == 7)
        return not_a_number();
    if (top && (type <= BF16 || type == E5M2))
        return mantissa ? not_a_number() : sign * two_to(1024);
    int whole = mantissa + (exponent ? 1 << mantissa_bits : 0);
    return sign * whole * two_to(max(exponent, 1) - bias - mantissa_bits);
}

DEVICE u32 field(u64 word, int first_bit, int bits) {
    return word >> first_bit & (1ull << bits) - 1;
}
