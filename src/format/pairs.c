/* Which activations each weight format multiplies. */
#include "base/base.h"
#include "format/format.h"

#include <stdio.h>

#define ONLY(format) (1U << (format))

enum {
    ACTS_16_BIT = ONLY(NIB_BF16) | ONLY(NIB_F16),
    ACTS_FP4 = ONLY(NIB_MXFP4) | ONLY(NIB_NVFP4),
    ACTS_GGUF = ACTS_16_BIT | ONLY(NIB_Q8_1),
};

static const unsigned acts_of[] = {
    [NIB_BF16] = ONLY(NIB_BF16) | ACTS_FP4,
    [NIB_F16] = ONLY(NIB_F16) | ACTS_FP4,
    [NIB_MXFP4] = ACTS_GGUF | ONLY(NIB_MXFP4) | ONLY(NIB_MXFP8) | ONLY(NIB_FP8),
    [NIB_NVFP4] = ACTS_GGUF | ONLY(NIB_NVFP4),
    [NIB_MXFP8] = ACTS_16_BIT | ONLY(NIB_MXFP8),
    [NIB_FP8] = ACTS_16_BIT | ONLY(NIB_FP8),
    [NIB_INT2] = ACTS_GGUF | ACTS_FP4,
    [NIB_INT3] = ACTS_GGUF | ACTS_FP4,
    [NIB_INT4] = ACTS_GGUF | ONLY(NIB_FP8) | ONLY(NIB_INT4) | ONLY(NIB_INT8),
    [NIB_INT8] = ACTS_GGUF | ONLY(NIB_INT8),
    [NIB_Q2_0] = ACTS_GGUF,
    [NIB_Q4_0] = ACTS_GGUF,
    [NIB_Q5_0] = ACTS_GGUF,
    [NIB_Q8_0] = ACTS_GGUF,
    [NIB_Q4_K] = ACTS_GGUF,
    [NIB_Q5_K] = ACTS_GGUF,
    [NIB_Q6_K] = ACTS_GGUF,
    [NIB_IQ4_NL] = ACTS_GGUF,
    [NIB_IQ4_XS] = ACTS_GGUF,
};

bool format_is_activation(nib_format format) {
    unsigned all = 0;
    for (int weights = 0; weights < NIB_COUNT(acts_of); weights++)
        all |= acts_of[weights];
    return (all & ONLY(format)) != 0;
}

static const char *refusal_reason(nib_format weights, nib_format acts) {
    const format_info *w = format_get(weights), *x = format_get(acts);
    if (!format_is_activation(acts))
        return "that is not an activation format";
    if (w->element == ELEMENT_FLOAT && x->element == ELEMENT_FLOAT)
        return "neither 16-bit type holds the other's values";
    if (acts == NIB_Q8_1)
        return "integer dot products need weights that are small integers";
    if (w->element == ELEMENT_GGUF)
        return "GGUF weights have their own quantised activations";
    if (w->element != ELEMENT_INT && x->element == ELEMENT_INT)
        return "integer activations need integer weights";
    if (w->block && x->block && w->block != x->block)
        return "their scale blocks differ in length";
    if (x->bits < w->bits)
        return "the activations would be coarser than the weights";
    return "their elements and scales share no tensor-core form";
}

nib_status pair_check(nib_format weights, nib_format acts) {
    unsigned allowed = acts_of[weights];
    if (allowed & ONLY(acts))
        return NIB_OK;
    const char *name = format_get(weights)->name;
    if (weights == NIB_Q8_1)
        return nib_set_error(NIB_ERROR_UNSUPPORTED, "q8_1 is for activations; weights use q8_0");
    if (!allowed)
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "%s weights are not supported: quantise them, or use bf16 or f16",
                             name);
    char list[128] = "";
    int used = 0;
    for (nib_format format = NIB_F32; format_get(format); format++)
        if (allowed & ONLY(format))
            used += snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "",
                             format_get(format)->name);
    return nib_set_error(NIB_ERROR_UNSUPPORTED,
                         "%s weights do not go with %s activations: %s; they take %s", name,
                         format_get(acts)->name, refusal_reason(weights, acts), list);
}

nib_status pair_check_encodings(const nib_encoding *weights, const nib_encoding *acts) {
    NIB_TRY(pair_check(weights->format, acts->format));
    const format_info *w = format_get(weights->format), *x = format_get(acts->format);
    bool zero_points = weights->flags & NIB_HAS_ZERO_POINTS;
    if (w->element == ELEMENT_INT && x->element == ELEMENT_E2M1 && (weights->group || zero_points))
        return nib_set_error(NIB_ERROR_UNSUPPORTED,
                             "%s weights with group %d and %szero points do not go with %s "
                             "activations: E2M1 holds them only with group 0 and no zero points",
                             w->name, weights->group, zero_points ? "" : "no ", x->name);
    return NIB_OK;
}
