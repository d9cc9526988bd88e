#include "format/format.h"

#include "base/base.h"

static const format_info formats[] = {
    [NIB_F32] = {"f32", ELEMENT_FLOAT, 32, SCALE_NONE, 0},
    [NIB_BF16] = {"bf16", ELEMENT_FLOAT, 16, SCALE_NONE, 0},
    [NIB_F16] = {"f16", ELEMENT_FLOAT, 16, SCALE_NONE, 0},
    [NIB_MXFP4] = {"mxfp4", ELEMENT_E2M1, 4, SCALE_E8M0, 32},
    [NIB_NVFP4] = {"nvfp4", ELEMENT_E2M1, 4, SCALE_E4M3, 16},
    [NIB_MXFP8] = {"mxfp8", ELEMENT_E4M3, 8, SCALE_E8M0, 32},
    [NIB_FP8] = {"fp8", ELEMENT_E4M3, 8, SCALE_FLOAT, 0},
    [NIB_INT2] = {"int2", ELEMENT_INT, 2, SCALE_FLOAT, 0},
    [NIB_INT3] = {"int3", ELEMENT_INT, 3, SCALE_FLOAT, 0},
    [NIB_INT4] = {"int4", ELEMENT_INT, 4, SCALE_FLOAT, 0},
    [NIB_INT8] = {"int8", ELEMENT_INT, 8, SCALE_FLOAT, 0},
    [NIB_Q8_1] = {"q8_1", ELEMENT_GGUF, 8, SCALE_INLINE, 32, 36},
    [NIB_Q2_0] = {"q2_0", ELEMENT_GGUF, 2, SCALE_INLINE, 64, 18},
    [NIB_Q4_0] = {"q4_0", ELEMENT_GGUF, 4, SCALE_INLINE, 32, 18},
    [NIB_Q5_0] = {"q5_0", ELEMENT_GGUF, 5, SCALE_INLINE, 32, 22},
    [NIB_Q8_0] = {"q8_0", ELEMENT_GGUF, 8, SCALE_INLINE, 32, 34},
    [NIB_Q4_K] = {"q4_k", ELEMENT_GGUF, 4, SCALE_INLINE, 256, 144},
    [NIB_Q5_K] = {"q5_k", ELEMENT_GGUF, 5, SCALE_INLINE, 256, 176},
    [NIB_Q6_K] = {"q6_k", ELEMENT_GGUF, 6, SCALE_INLINE, 256, 210},
    [NIB_IQ4_NL] = {"iq4_nl", ELEMENT_GGUF, 4, SCALE_INLINE, 32, 18},
    [NIB_IQ4_XS] = {"iq4_xs", ELEMENT_GGUF, 4, SCALE_INLINE, 256, 136},
};

const format_info *format_get(nib_format format) {
    int index = (int)format;
    return index > 0 && index < NIB_COUNT(formats) ? &formats[index] : NULL;
}

int format_zero_code(nib_format format) {
    const format_info *info = &formats[format];
    return info->element == ELEMENT_INT && info->bits < 8 ? 1 << (info->bits - 1) : 0;
}

bool encoding_needs_outer_scale(const nib_encoding *encoding) {
    scale_kind scale = formats[encoding->format].scale;
    return scale == SCALE_E4M3 || (scale == SCALE_FLOAT && encoding->group == 0);
}
