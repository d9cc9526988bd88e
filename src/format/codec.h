/* Scalar codecs. Encoders round to nearest, ties to even, and keep the sign of zero.
 * The 4- and 8-bit ones saturate, as NVIDIA's conversions do; the 16-bit ones overflow to Inf. */
#ifndef NIB_CODEC_H
#define NIB_CODEC_H

#include "nibble.h"

#include <math.h>
#include <string.h>

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* For exponents from -126 to 127. */
static inline float power_of_two(int exponent) {
    return bits_float((uint32_t)(exponent + 127) << 23);
}

/* A finite code of a type with one sign bit and these field widths. */
static inline float minifloat_decode(uint32_t code, int exponent_bits, int mantissa_bits) {
    int bias = (1 << (exponent_bits - 1)) - 1, width = exponent_bits + mantissa_bits;
    uint32_t magnitude = code & ((1U << width) - 1);
    uint32_t bits = magnitude >> mantissa_bits
                        ? (magnitude << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23)
                        : float_bits((float)magnitude * power_of_two(1 - bias - mantissa_bits));
    return bits_float(bits | code >> width << 31);
}

/* Any value but NaN. Magnitudes stop at the code `largest`. */
static inline uint32_t minifloat_encode(float value, int exponent_bits, int mantissa_bits,
                                        uint32_t largest) {
    int bias = (1 << (exponent_bits - 1)) - 1, dropped = 23 - mantissa_bits;
    float magnitude = fabsf(value);
    uint32_t code;
    if (magnitude < power_of_two(1 - bias)) {
        /* The last bit of this float is worth one subnormal step, so the addition rounds. */
        float anchor = power_of_two(1 - bias + dropped);
        code = float_bits(magnitude + anchor) - float_bits(anchor);
    } else {
        uint32_t bits = float_bits(magnitude) - ((uint32_t)(127 - bias) << 23);
        code = (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    }
    uint32_t sign = float_bits(value) >> 31 << (exponent_bits + mantissa_bits);
    return sign | (code < largest ? code : largest);
}

static inline float e2m1_decode(uint32_t code) {
    static const float values[16] = {0.0F,  0.5F,  1,  1.5F,  2,  3,  4,  6,
                                     -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    return values[code];
}

/* E2M1 has no NaN, which becomes +6. */
static inline uint32_t e2m1_encode(float value) {
    return isnan(value) ? 7 : minifloat_encode(value, 2, 1, 7);
}

enum { E4M3_NAN = 0x7F, E8M0_NAN = 0xFF };

static inline float e4m3_decode(uint32_t code) {
    return (code & 0x7F) == E4M3_NAN ? NAN : minifloat_decode(code, 4, 3);
}

static inline uint32_t e4m3_encode(float value) {
    return isnan(value) ? E4M3_NAN : minifloat_encode(value, 4, 3, 0x7E);
}

static inline float f16_decode(uint32_t code) {
    if ((code & 0x7C00) == 0x7C00)
        return bits_float((code & 0x8000) << 16 | 0x7F800000 | (code & 0x3FF) << 13);
    return minifloat_decode(code, 5, 10);
}

static inline uint32_t f16_encode(float value) {
    return isnan(value) ? 0x7FFF : minifloat_encode(value, 5, 10, 0x7C00);
}

static inline float e5m2_decode(uint32_t code) { return f16_decode(code << 8); }

static inline uint32_t e5m2_encode(float value) {
    return isnan(value) ? 0x7F : minifloat_encode(value, 5, 2, 0x7B);
}

static inline float bf16_decode(uint32_t code) { return bits_float(code << 16); }

static inline uint32_t bf16_encode(float value) {
    uint32_t bits = float_bits(value);
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float e8m0_decode(uint32_t code) {
    return code == E8M0_NAN ? NAN : code == 0 ? 0x1p-127F : bits_float(code << 23);
}

/* NaN unless every value is finite. */
static inline float finite_amax(const float *values, int count) {
    float amax = 0;
    for (int i = 0; i < count; i++)
        amax = !isfinite(values[i]) ? NAN : fabsf(values[i]) > amax ? fabsf(values[i]) : amax;
    return amax;
}

/* The scale of an MX block whose largest magnitude is `amax`, and whose elements reach `limit`. */
static inline uint32_t e8m0_encode(float amax, float limit, nib_rounding rounding) {
    const uint32_t fraction_mask = 0x7FFFFF, root_two = 0x3504F3;
    if (!isfinite(amax))
        return E8M0_NAN;
    uint32_t fraction = float_bits(amax) & fraction_mask;
    bool bump = rounding == NIB_ROUND_CEIL      ? fraction > (float_bits(limit) & fraction_mask)
                : rounding == NIB_ROUND_NEAREST ? fraction > root_two
                                                : false;
    int code = (int)(float_bits(amax) >> 23) - (int)(float_bits(limit) >> 23) + 127 + bump;
    return code < 0 ? 0 : (uint32_t)code;
}

/* ---- Arrays of F32, BF16 or F16, at any alignment ---- */

static inline float float_load(const void *array, int64_t index, nib_format type) {
    if (type == NIB_F32) {
        float value;
        memcpy(&value, (const char *)array + 4 * index, sizeof value);
        return value;
    }
    uint16_t code;
    memcpy(&code, (const char *)array + 2 * index, sizeof code);
    return type == NIB_BF16 ? bf16_decode(code) : f16_decode(code);
}

static inline void float_store(void *array, int64_t index, nib_format type, float value) {
    if (type == NIB_F32) {
        memcpy((char *)array + 4 * index, &value, sizeof value);
        return;
    }
    uint16_t code = (uint16_t)(type == NIB_BF16 ? bf16_encode(value) : f16_encode(value));
    memcpy((char *)array + 2 * index, &code, sizeof code);
}

static inline float float_round(float value, nib_format type) {
    char stored[sizeof(float)];
    float_store(stored, 0, type, value);
    return float_load(stored, 0, type);
}

#endif
