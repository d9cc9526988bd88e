/* Finds the layers among a model's tensors, and gathers those that are one expert each. */
#include <ctype.h>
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

static const anchor anchors[] = {
    {".weight", describe_weight},         {".weight_packed", describe_packed_weight},
    {".qweight", describe_qweight},       {"_proj_blocks", describe_gpt_oss},
    {"_weight.blocks", describe_gpt_oss}, {".compressed", describe_sparse},
};

/* The length of `name` without `suffix`; 0 if it does not end so. */
static size_t stem_length(const char *name, const char *suffix) {
    size_t length = strlen(name), tail = strlen(suffix);
    if (length <= tail || strcmp(name + length - tail, suffix) != 0)
        return 0;
    /* GPT-OSS's "down_proj_blocks" and "down_proj_scales" belong to "down_proj". */
    return length - tail + (strncmp(suffix, "_proj_", 6) ? 0 : strlen("_proj"));
}

static int compare_layers(const void *left, const void *right) {
    return strverscmp(((const layer *)left)->name, ((const layer *)right)->name);
}

static const layer *find_stem(const layer *layers, int64_t count, const char *name, size_t length) {
    char stem[MAX_NAME_BYTES + 1];
    if (length == 0 || length > MAX_NAME_BYTES)
        return NULL;
    snprintf(stem, sizeof stem, "%.*s", (int)length, name);
    layer key = {.name = stem};
    return bsearch(&key, layers, (size_t)count, sizeof key, compare_layers);
}

const layer *layers_find(const nib_model *model, const char *name) {
    const layer *listed = model->layers, *gathered = listed + model->layer_count;
    const layer *found = find_stem(listed, model->layer_count, name, strlen(name));
    for (int i = 0; !found && i < NIB_COUNT(anchors); i++)
        found = find_stem(listed, model->layer_count, name, stem_length(name, anchors[i].suffix));
    if (!found)
        found = find_stem(listed, model->layer_count, name, stem_length(name, "_weight"));
    return found ? found : find_stem(gathered, model->gathered_count, name, strlen(name));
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
    bool quantised = kind->describe != describe_weight || !tensor_is(l->codes, DTYPES_FLOAT);
    if (quantised && config->unsupported[0])
        return UNSUPPORTED("%s", config->unsupported);
    NIB_TRY(kind->describe(model, l));
    if (quantised && config->format && config->format != l->encoding.format)
        return TENSOR_ERROR(l->codes, "the layer's tensors are %s, but the config says %s",
                            nib_format_name(l->encoding.format), nib_format_name(config->format));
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

static nib_status keep_unsupported(layer *l, nib_status status) {
    if (status != NIB_ERROR_UNSUPPORTED)
        return status;
    l->unsupported = strdup(nib_last_error());
    return l->unsupported ? NIB_OK : OUT_OF_MEMORY();
}

static nib_status add_layer_of(nib_model *model, const tensor *t) {
    for (const anchor *kind = anchors; kind < anchors + NIB_COUNT(anchors); kind++) {
        size_t length = stem_length(t->name, kind->suffix);
        /* Norms and convolutions have a ".weight" too. */
        if (!length || (kind->describe == describe_weight && (t->rank != 2 || t->count == 0)))
            continue;
        layer *l = &model->layers[model->layer_count++];
        *l = (layer){.name = strndup(t->name, length),
                     .convention = "unknown",
                     .experts = 1,
                     .bytes = (int64_t)t->bytes,
                     .codes = t};
        return l->name ? keep_unsupported(l, describe(model, kind, l)) : OUT_OF_MEMORY();
    }
    return NIB_OK;
}

/* Scales whose weights are gone would otherwise be a layer that silently vanished. */
static nib_status check_has_weights(const nib_model *model, const tensor *t) {
    static const char *const suffixes[] = {".weight_scale", ".weight_scale_inv", ".qzeros",
                                           "_proj_scales", "_weight.scales"};
    for (int i = 0; i < NIB_COUNT(suffixes); i++) {
        size_t length = stem_length(t->name, suffixes[i]);
        if (!length || find_stem(model->layers, model->layer_count, t->name, length))
            continue;
        char weight[MAX_NAME_BYTES + 8];
        snprintf(weight, sizeof weight, "%.*s.weight", (int)length, t->name);
        if (!model_tensor(model, weight))
            return TENSOR_ERROR(t, "the weights that it belongs to are missing");
    }
    return NIB_OK;
}

static bool same_kind(const layer *a, const layer *b) {
    return a->n == b->n && a->k == b->k && !a->bias == !b->bias &&
           !memcmp(&a->encoding, &b->encoding, sizeof a->encoding);
}

/* `first` is PREFIX.0.REST, where PREFIX has `prefix` bytes. */
static nib_status collect_experts(const nib_model *model, const layer *first, int prefix,
                                  layer *gathered) {
    for (;;) {
        char name[MAX_NAME_BYTES + 16];
        int length = snprintf(name, sizeof name, "%.*s.%d%s", prefix, first->name,
                              gathered->experts, first->name + prefix + 2);
        const layer *member = find_stem(model->layers, model->layer_count, name, (size_t)length);
        if (!member)
            return NIB_OK;
        if (member->unsupported)
            return UNSUPPORTED("%s: %s", member->name, member->unsupported);
        if (member->experts != 1 || !same_kind(first, member))
            return UNSUPPORTED("%s differs from expert 0 in shape or format", member->name);
        const layer **grown = (const layer **)reallocarray(
            (void *)gathered->members, (size_t)gathered->experts + 1, sizeof(const layer *));
        if (!grown)
            return OUT_OF_MEMORY();
        gathered->members = grown;
        grown[gathered->experts++] = member;
        gathered->bytes += member->bytes;
    }
}

/* Where the number of the expert starts in a layer's name; NULL if it has none. */
static const char *expert_number(const char *name) {
    const char *at = strstr(name, "experts.");
    return at && isdigit((unsigned char)at[strlen("experts.")]) ? at + strlen("experts.") : NULL;
}

static nib_status gather_experts(nib_model *model, const layer *first) {
    const char *number = expert_number(first->name);
    if (!number || strncmp(number, "0.", 2) != 0)
        return NIB_OK;
    int prefix = (int)(number - first->name) - 1;
    char name[MAX_NAME_BYTES + 1];
    snprintf(name, sizeof name, "%.*s%s", prefix, first->name, number + 1);
    layer *gathered = &model->layers[model->layer_count + model->gathered_count++];
    *gathered = (layer){.name = strdup(name),
                        .convention = first->convention,
                        .encoding = first->encoding,
                        .n = first->n,
                        .k = first->k,
                        .bias = first->bias};
    if (!gathered->name)
        return OUT_OF_MEMORY();
    return keep_unsupported(gathered, collect_experts(model, first, prefix, gathered));
}

/* Gathering stops at the first absent number, so an expert past it would be left out. */
static nib_status check_no_gap(nib_model *model, const layer *member) {
    const char *number = expert_number(member->name);
    if (!number)
        return NIB_OK;
    char *rest, name[MAX_NAME_BYTES + 1];
    long expert = strtol(number, &rest, 10);
    snprintf(name, sizeof name, "%.*s%s", (int)(number - member->name) - 1, member->name, rest);
    layer *gathered = (layer *)layers_find(model, name);
    if (!gathered || !gathered->members || gathered->unsupported || expert < gathered->experts)
        return NIB_OK;
    return keep_unsupported(gathered, UNSUPPORTED("expert %d is missing", gathered->experts));
}

nib_status layers_discover(nib_model *model) {
    /* A tensor makes at most one listed layer, and that at most one gathered layer. */
    model->layers = calloc(2 * (size_t)model->tensor_count + 1, sizeof(layer));
    if (!model->layers)
        return OUT_OF_MEMORY();
    model->config.conv1d |= has_conv1d(model);
    for (int64_t i = 0; i < model->tensor_count; i++)
        NIB_TRY(add_layer_of(model, &model->tensors[i]));

    layer *layers = model->layers;
    qsort(layers, (size_t)model->layer_count, sizeof *layers, compare_layers);
    for (int64_t i = 1; i < model->layer_count; i++)
        if (!compare_layers(&layers[i - 1], &layers[i]))
            return TENSOR_ERROR(layers[i].codes, "%s holds the weights of the same layer",
                                layers[i - 1].codes->name);
    for (int64_t i = 0; i < model->tensor_count && !model->config.unsupported[0]; i++)
        NIB_TRY(check_has_weights(model, &model->tensors[i]));

    for (int64_t i = 0; i < model->layer_count; i++)
        NIB_TRY(gather_experts(model, &layers[i]));
    qsort(layers + model->layer_count, (size_t)model->gathered_count, sizeof *layers,
          compare_layers);
    for (int64_t i = 0; i < model->layer_count; i++)
        NIB_TRY(check_no_gap(model, &layers[i]));
    return NIB_OK;
}

void layers_free(nib_model *model) {
    for (int64_t i = 0; i < model->layer_count + model->gathered_count; i++) {
        free(model->layers[i].name);
        free(model->layers[i].unsupported);
        free((void *)model->layers[i].members);
    }
    free(model->layers);
}
