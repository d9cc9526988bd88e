/* Finds the layers among a model's tensors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

typedef struct anchor {
    const char *suffix; /* of the tensor that holds the codes */
    nib_status (*describe)(const nib_model *model, layer *l);
} anchor;

static nib_status describe_sparse(const nib_model *model, layer *l) {
    (void)model;
    (void)l;
    return UNSUPPORTED("sparse weights are not supported");
}

/* Models differ in whether such a tensor is [experts, N, K] or [experts, K, N], and none says. */
static nib_status describe_stacked(const nib_model *model, layer *l) {
    (void)model;
    if (tensor_is(l->codes, DTYPES_FLOAT))
        l->convention = "plain";
    return UNSUPPORTED("experts stacked in one tensor are supported only as GPT-OSS's MXFP4");
}

static const anchor anchors[] = {
    {".weight", describe_weight},         {".weight_packed", describe_packed_weight},
    {".qweight", describe_qweight},       {"_proj_blocks", describe_gpt_oss},
    {"_weight.blocks", describe_gpt_oss}, {".compressed", describe_sparse},
    {"_proj", describe_stacked},
};

size_t stem_length(const char *name, const char *suffix) {
    size_t length = strlen(name), tail = strlen(suffix);
    if (length <= tail || strcmp(name + length - tail, suffix) != 0)
        return 0;
    /* GPT-OSS's "down_proj_blocks" and "down_proj_scales" belong to "down_proj". */
    return length - tail + (strncmp(suffix, "_proj", 5) ? 0 : strlen("_proj"));
}

static int compare_layers(const void *left, const void *right) {
    return strverscmp(((const layer *)left)->name, ((const layer *)right)->name);
}

void layers_sort(layer *layers, int64_t count) {
    qsort(layers, (size_t)count, sizeof *layers, compare_layers);
}

layer *layers_search(layer *layers, int64_t count, const char *name) {
    layer key = {.name = (char *)name};
    return bsearch(&key, layers, (size_t)count, sizeof key, compare_layers);
}

/* The listed layer that `name` names once `suffix` is taken off. */
static const layer *find_stem(const nib_model *model, const char *name, const char *suffix) {
    char stem[MAX_NAME_BYTES + 1];
    size_t length = stem_length(name, suffix);
    if (length == 0 || length > MAX_NAME_BYTES)
        return NULL;
    snprintf(stem, sizeof stem, "%.*s", (int)length, name);
    return layers_search(model->layers, model->layer_count, stem);
}

const layer *layers_find(const nib_model *model, const char *name) {
    const layer *found = find_stem(model, name, "");
    for (int i = 0; !found && i < NIB_COUNT(anchors); i++)
        found = find_stem(model, name, anchors[i].suffix);
    if (!found)
        found = find_stem(model, name, "_weight");
    return found ? found
                 : layers_search(model->layers + model->layer_count, model->gathered_count, name);
}

/* GPT-2's c_attn and c_fc widen their input, so more columns than rows means [K, N]. */
static bool has_conv1d(const nib_model *model) {
    for (const tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++)
        if ((stem_length(t->name, ".c_attn.weight") || stem_length(t->name, ".c_fc.weight")) &&
            tensor_is(t, DTYPES_FLOAT) && t->rank == 2 && t->shape[1] > t->shape[0])
            return true;
    return false;
}

static nib_status describe(const nib_model *model, const anchor *kind, layer *l) {
    const model_config *config = &model->config;
    bool quantised = !tensor_is(l->codes, DTYPES_FLOAT);
    if (quantised && config->unsupported[0])
        return UNSUPPORTED("%s", config->unsupported);
    l->scheme = config->scheme;
    NIB_TRY(kind->describe(model, l));
    nib_format stated = l->scheme.encoding.format;
    if (quantised && stated && stated != l->encoding.format)
        return TENSOR_ERROR(l->codes, "the layer's tensors are %s, but the config says %s",
                            nib_format_name(l->encoding.format), nib_format_name(stated));
    if (layer_part(model, l, ".pre_quant_scale"))
        return UNSUPPORTED("pre_quant_scale is not supported");
    if (kind->describe == describe_gpt_oss)
        return NIB_OK;
    l->bias = layer_part(model, l, ".bias");
    if (!l->bias)
        return NIB_OK;
    NIB_TRY(tensor_expect_type(l->bias, DTYPES_FLOAT));
    if (!quantised && l->bias->rank == 2)
        return UNSUPPORTED("its bias has two dimensions, so it is not a linear layer");
    return tensor_expect_shape(l->bias, 1, &l->n);
}

/* Norms and convolutions have a ".weight" too. */
static bool holds_a_layer(const nib_model *model, const anchor *kind, const tensor *t) {
    if (kind->describe == describe_weight)
        return (t->rank == 2 && t->count > 0) || scales_beside(model, t);
    return kind->describe != describe_stacked || (t->rank == 3 && strstr(t->name, "experts."));
}

/* Named by the first `length` bytes of its codes' name, which is NULL if memory ran out. */
static layer *add_layer(nib_model *model, const tensor *t, size_t length) {
    layer *l = &model->layers[model->layer_count++];
    *l = (layer){.name = strndup(t->name, length),
                 .convention = "unknown",
                 .experts = 1,
                 .bytes = (int64_t)t->bytes,
                 .codes = t};
    return l;
}

static nib_status add_gguf_layer_of(nib_model *model, const tensor *t) {
    if (!t->name[0] || !gguf_holds_a_layer(t))
        return NIB_OK;
    size_t length = stem_length(t->name, ".weight");
    layer *l = add_layer(model, t, length ? length : strlen(t->name));
    return l->name ? layer_keep_unsupported(l, describe_gguf(model, l)) : OUT_OF_MEMORY();
}

static nib_status add_layer_of(nib_model *model, const tensor *t) {
    for (const anchor *kind = anchors; kind < anchors + NIB_COUNT(anchors); kind++) {
        size_t length = stem_length(t->name, kind->suffix);
        if (!length || !holds_a_layer(model, kind, t))
            continue;
        layer *l = add_layer(model, t, length);
        return l->name ? layer_keep_unsupported(l, describe(model, kind, l)) : OUT_OF_MEMORY();
    }
    return NIB_OK;
}

/* Scales whose weights are gone would otherwise be a layer that silently vanished. */
static nib_status check_has_weights(const nib_model *model, const tensor *t) {
    static const char *const suffixes[] = {".weight_scale", ".weight_scale_inv", ".qzeros",
                                           "_proj_scales", "_weight.scales"};
    for (int i = 0; i < NIB_COUNT(suffixes); i++)
        if (stem_length(t->name, suffixes[i]) && !find_stem(model, t->name, suffixes[i]))
            return TENSOR_ERROR(t, "the weights that it belongs to are missing");
    return NIB_OK;
}

nib_status layers_discover(nib_model *model) {
    /* A tensor makes at most one listed layer, and that one gathered and one joined layer. */
    model->layers = calloc(3 * (size_t)model->tensor_count + 1, sizeof(layer));
    if (!model->layers)
        return OUT_OF_MEMORY();
    model->config.conv1d |= has_conv1d(model);
    for (int64_t i = 0; i < model->tensor_count; i++)
        NIB_TRY((model->is_gguf ? add_gguf_layer_of : add_layer_of)(model, &model->tensors[i]));

    layer *layers = model->layers;
    layers_sort(layers, model->layer_count);
    for (int64_t i = 1; i < model->layer_count; i++)
        if (!compare_layers(&layers[i - 1], &layers[i]))
            return TENSOR_ERROR(layers[i].codes, "%s holds the weights of the same layer",
                                layers[i - 1].codes->name);
    for (int64_t i = 0; i < model->tensor_count && !model->config.unsupported[0]; i++)
        NIB_TRY(check_has_weights(model, &model->tensors[i]));
    return experts_gather(model);
}

void layers_free(nib_model *model) {
    for (int64_t i = 0; i < model->layer_count + model->gathered_count; i++) {
        free(model->layers[i].name);
        free(model->layers[i].unsupported);
        free((void *)model->layers[i].members);
        free(model->layers[i].gate_and_up);
    }
    free(model->layers);
}
