/* Chooses a quantised layer's scheme among those of the config.
 *
 * Configs pick layers by class and by Python's regular expressions, over names that need not be the
 * file's. So unless the config gives the layer's very name, its tensors choose: it is described
 * under each scheme in turn, and those that fit must agree. */
#include <stdio.h>

#include "layer.h"

/* By the layer's name, or that of a module that holds it. NULL if the config has neither. */
static const scheme *named_scheme(const model_config *config, const layer *l) {
    char name[MAX_NAME_BYTES + 1], *dot = name;
    snprintf(name, sizeof name, "%s", l->name);
    while (config->named && dot) {
        const json_t *index = json_object_get(config->named, name);
        if (index)
            return &config->schemes[json_integer_value(index)];
        if ((dot = strrchr(name, '.')))
            *dot = '\0';
    }
    return NULL;
}

static nib_status describe_under(const scheme *stated, describer *describe, layer *l) {
    l->scheme = stated;
    l->stated = stated->encoding;
    l->exact = stated->exact;
    NIB_TRY(describe(l));
    /* The method fp8 leaves it to the tensors to say that they are MXFP8. */
    bool is_mx = l->encoding.format == NIB_MXFP8 && stated->acts.format == NIB_FP8;
    l->acts = is_mx ? (nib_encoding){NIB_MXFP8} : stated->acts;
    nib_format format = l->stated.format;
    if (format && format != l->encoding.format)
        return TENSOR_ERROR(l->codes, "the layer's tensors are %s, but the config says %s",
                            nib_format_name(l->encoding.format), nib_format_name(format));
    return NIB_OK;
}

/* Two descriptions of the same tensors. `kept` becomes what holds under both. */
static nib_status reconcile(layer *kept, const layer *other) {
    const scale_grid *a = &kept->grid, *b = &other->grid;
    bool same_input = kept->input_format == other->input_format;
    bool same_acts = !memcmp(&kept->acts, &other->acts, sizeof kept->acts);
    bool same_grid =
        (a->cols <= 1 || a->width == b->width) && (a->rows <= 1 || a->height == b->height);
    bool bytes = tensor_is(kept->codes, DTYPE_I8) && integer_bits(kept->encoding.format) &&
                 integer_bits(other->encoding.format);
    if (!same_grid || kept->k != other->k ||
        (!bytes && kept->encoding.format != other->encoding.format))
        return UNSUPPORTED("its tensors fit several schemes of the config, which does not name it");
    if (bytes && integer_bits(other->encoding.format) > integer_bits(kept->encoding.format))
        *kept = *other; /* the wider type holds both */
    if (!same_input)
        kept->input_scale = NULL;
    if (!same_acts)
        kept->acts = (nib_encoding){0};
    return NIB_OK;
}

nib_status describe_quantised(describer *describe, layer *l) {
    static const scheme unstated;
    const model_config *config = &l->model->config;
    const scheme *only = config->scheme_count > 1 ? named_scheme(config, l)
                         : config->scheme_count   ? config->schemes
                                                  : &unstated;
    if (only) {
        NIB_TRY(check_refusal(&only->unsupported));
        return describe_under(only, describe, l);
    }

    const layer blank = *l;
    const scheme *refused = NULL;
    for (const scheme *s = config->schemes; s < config->schemes + config->scheme_count; s++) {
        layer tried = blank;
        refused = !refused && s->unsupported.text[0] ? s : refused;
        if (s->unsupported.text[0] && !s->encoding.format)
            continue;
        nib_status status = describe_under(s, describe, &tried);
        if (status == NIB_ERROR_MEMORY)
            return status;
        if (status != NIB_OK)
            continue;
        NIB_TRY(check_refusal(&s->unsupported));
        if (l->scheme)
            NIB_TRY(reconcile(l, &tried));
        else
            *l = tried;
    }
    if (l->scheme)
        return NIB_OK;
    if (refused)
        return UNSUPPORTED("its tensors fit no supported scheme, and %s",
                           refused->unsupported.text);
    NIB_TRY(describe_under(&unstated, describe, l));
    return TENSOR_ERROR(l->codes, "the layer's tensors fit no scheme of the config");
}
