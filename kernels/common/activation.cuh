// Activation functions in FP32. NaN passes through every one.
#pragma once

#include "common/base.cuh"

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

// `up` is read only by the gated kinds.
DEVICE float activate(int kind, float x, float up) {
    switch (kind) {
    case ACT_SILU:
        return x * sigmoid(x);
    case ACT_GELU:
        return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case ACT_RELU2:
        return x < 0.0f ? 0.0f : x * x;
    case ACT_SWIGLU:
        return x * sigmoid(x) * up;
    case ACT_SWIGLU_CLAMPED:
        x = at_most(x, 7.0f);
        return x * sigmoid(1.702f * x) * (1.0f - at_most(-at_most(up, 7.0f), 7.0f));
    default:
        return x;
    }
}
