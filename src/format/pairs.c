/* Whether weights and activations go together, and why not. */
#include "base/base.h"
#include "base/phrase.h"
#include "format/format.h"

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
    const char *name = format_get(weights)->name;
    unsigned allowed = format_get(weights)->takes;
    if (allowed & format_get(acts)->as_x)
        return NIB_OK;
    if (weights == NIB_Q8_1)
        return UNSUPPORTED("q8_1 is for activations; weights use q8_0");
    if (!allowed)
        return UNSUPPORTED("%s weights are not supported: quantise them, or use bf16 or f16", name);
    phrase list = {""};
    for (nib_format format = NIB_F32; format_get(format); format++)
        if (allowed & format_get(format)->as_x)
            list = phrase_of("%s%s%s", list.text, *list.text ? ", " : "", format_get(format)->name);
    return UNSUPPORTED("%s weights do not go with %s activations: %s; they take %s", name,
                       format_get(acts)->name, refusal_reason(weights, acts), list.text);
}

nib_status pair_check_encodings(const nib_encoding *weights, const nib_encoding *acts) {
    NIB_TRY(pair_check(weights->format, acts->format));
    const format_info *w = format_get(weights->format), *x = format_get(acts->format);
    bool zero_points = weights->flags & NIB_HAS_ZERO_POINTS;
    if (w->element == ELEMENT_INT && x->element == ELEMENT_E2M1 && (weights->group || zero_points))
        return UNSUPPORTED("%s weights with group %d and %szero points do not go with %s "
                           "activations: E2M1 holds them only with group 0 and no zero points",
                           w->name, weights->group, zero_points ? "" : "no ", x->name);
    return NIB_OK;
}
