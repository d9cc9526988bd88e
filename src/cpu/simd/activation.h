/* Activation functions on vectors. Each is within 2^-21 of its arguments' magnitude. */
#ifndef NIB_SIMD_ACTIVATION_H
#define NIB_SIMD_ACTIVATION_H

#include "cpu/simd/vector.h"

/* The coefficients come highest first. */
INLINE vfloat polynomial(vfloat x, const float *coefficients, int count) {
    vfloat sum = splat(coefficients[0]);
    UNROLLED (int i = 1; i < count; i++)
        sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

/* 2^n times a Taylor series. The ends of n's range give 0 and Inf, and NaN gives 0. */
INLINE vfloat exponential(vfloat x) {
    static const float series[] = {1 / 5040.0F, 1 / 720.0F, 1 / 120.0F, 1 / 24.0F,
                                   1 / 6.0F,    0.5F,       1,          1};
    const float log2_high = 0x1.62E4p-1F, log2_low = 0x1.7F7D1Cp-20F;
    x = lesser(greater(x, splat(-88)), splat(88.5F));
    vint biased = truncated(multiply_add(x, splat(1.44269504F), splat(127.5F)));
    vfloat n = to_float(127 - biased);
    vfloat rest = multiply_add(n, splat(log2_low), multiply_add(n, splat(log2_high), x));
    return polynomial(rest, series, NIB_COUNT(series)) * (vfloat)(biased << 23);
}

/* The normal distribution's curve, with erfc as in Abramowitz and Stegun, 7.1.26. */
INLINE vfloat normal_curve(vfloat x) {
    static const float terms[] = {1.061405429F,  -1.453152027F, 1.421413741F,
                                  -0.284496736F, 0.254829592F,  0};
    vfloat z = greater(-x, x) * 0.70710678F, t = 1 / (1 + 0.3275911F * z);
    vfloat tail = 0.5F * polynomial(t, terms, NIB_COUNT(terms)) * exponential(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

/* x * curve(at) */
INLINE vfloat times_curve(curve_kind curve, vfloat x, vfloat at) {
    switch (curve) {
    case CURVE_ONE:
        break;
    case CURVE_SIGMOID:
        return x / (1 + exponential(-at));
    case CURVE_NORMAL:
        return x * normal_curve(at);
    case CURVE_NORMAL_TANH: /* (1 + tanh(u)) / 2 is the sigmoid of 2u */
        return x / (1 + exponential(-1.59576912F * at * (1 + 0.044715F * at * at)));
    case CURVE_RELU:
        return choose(at < 0, splat(0), x * at);
    }
    return x;
}

/* NaN passes every clamp. */
INLINE void activate(const activation_params *activation, float *values, const float *ups,
                     int count) {
    const activation_info row = ACTIVATIONS[activation->kind];
    vfloat limit = splat(activation->limit), alpha = splat(activation->alpha);
    ROLLED (int i = 0; i < count; i += LANES) {
        vfloat x = lesser(limit, (vfloat)load(values + i));
        x = times_curve(row.curve, x, alpha * x);
        if (row.gated)
            x *= greater(-limit, lesser(limit, (vfloat)load(ups + i))) + row.up_offset;
        store(values + i, x);
    }
}

#endif
