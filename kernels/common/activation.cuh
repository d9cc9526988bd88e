// Activation functions in FP32. NaN passes through every one.
#pragma once

#include "common/base.cuh"

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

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
        x = x > 7.0f ? 7.0f : x;
        up = up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up;
        return x * sigmoid(1.702f * x) * (up + 1.0f);
    default:
        return x;
    }
}
