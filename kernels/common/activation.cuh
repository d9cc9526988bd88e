// The kernel's activation in FP32, from its row of the table.
#pragma once

#include "common/base.cuh"
#include "tables/epilogue.h"

constexpr curve_kind CURVE = ACTIVATIONS[ACTIVATION].curve;
constexpr bool IS_GATED = ACTIVATIONS[ACTIVATION].gated;
constexpr float UP_OFFSET = ACTIVATIONS[ACTIVATION].up_offset;

// Subnormals would change nothing here, and guarding them takes more instructions than the rest.
DEVICE float sigmoid(float x) {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
}

DEVICE float at_most(float x, float limit) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
#else
    return x > limit ? limit : x;
#endif
}

// x * curve(at). AS_PYTORCH takes its CUDA formulas, to match them bit for bit.
template <bool AS_PYTORCH> DEVICE float times_curve(float x, float at) {
    switch (CURVE) {
    case CURVE_SIGMOID:
        return AS_PYTORCH ? x / (1.0f + expf(-at)) : x * sigmoid(at);
    case CURVE_NORMAL:
        return 0.5f * x * (1.0f + erff(at * 0.70710678f));
    case CURVE_NORMAL_TANH:
        at = 0.79788456f * (at + 0.044715f * (at * at * at));
        return AS_PYTORCH ? 0.5f * x * (1.0f + tanhf(at)) : x * sigmoid(2.0f * at);
    case CURVE_RELU:
        return at < 0.0f ? 0.0f : x * at;
    default:
        return x;
    }
}

// `up` is read only if IS_GATED. `stored` rounds the result of each of PyTorch's operations, of
// which x * curve(x) is a single one.
template <bool AS_PYTORCH, typename Round>
DEVICE float activate(const activation_params &p, float x, float up, Round stored) {
    if (!IS_GATED)
        return stored(times_curve<AS_PYTORCH>(x, x));
    float limit = stored(p.limit);
    x = at_most(x, limit);
    up = -at_most(-at_most(up, limit), limit);
    x = AS_PYTORCH && p.alpha != 1.0f ? x * stored(times_curve<true>(1.0f, stored(p.alpha * x)))
                                      : times_curve<AS_PYTORCH>(x, p.alpha * x);
    return stored(stored(x) * (UP_OFFSET != 0 ? stored(up + UP_OFFSET) : up));
}

DEVICE float activate(const activation_params &p, float x, float up) {
    return activate<false>(p, x, up, [](float value) { return value; });
}
