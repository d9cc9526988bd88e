/* Finds the layers among a model's tensors. */
#include <stdlib.h>

#include "layer.h"

typedef struct anchor {
    const char *suffix; /* of the tensor that holds the codes */
    describer *describe;
} anchor;

static nib_status describe_sparse(layer *l) {
    (void)l;
    return UNSUPPORTED("sparse weights are not supported");
}

/* Models differ in whether such a tensor is [experts, N, K] or [experts, K, N], and none says. */
static nib_status describe_stacked(layer *l) {
    if (tensor_is(l->codes, DTYPES_FLOAT))
        l->convention = "plain";
    return UNSUPPORTED("experts stacked in one tensor are supported only as GPT-OSS's MXFP4");
}

/* Scales whose weights are gone would otherwise be a layer that silently vanished. */
static nib_status describe_orphan(layer *l) {
    if (l->model->config.method == METHOD_AWQ && stem_length(l->codes->name, ".scales"))
        return UNSUPPORTED("tensor %s divides an activation, which is not supported",
                           l->codes->name);
    return TENSOR_ERROR(l->codes, "the weights that it belongs to are missing");
}

static const anchor orphans[] = {
    {".weight_scale", describe_orphan},  {".weight_scale_inv", describe_orphan},
    {".qzeros", describe_orphan},        {"_proj_scales", describe_orphan},
    {"_weight.scales", describe_orphan}, {".scales", describe_orphan},
};

static const anchor anchors[] = {
    {".weight", describe_weight},         {".weight_packed", describe_packed_weight},
    {".qweight", describe_qweight},       {"_proj_blocks", describe_gpt_oss},
    {"_weight.blocks", describe_gpt_oss}, {".compressed", describe_sparse},
    {"_proj", describe_stacked},          {"._weight_qdata", describe_orphan},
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

/* The layer that `name` names once `suffix` is taken off. */
static const layer *find_stem(layer *layers, int64_t count, const char *name, const char *suffix) {
    size_t length = stem_length(name, suffix);
    if (length == 0 || length > MAX_NAME_BYTES)
        return NULL;
    return layers_search(layers, count, phrase_of("%.*s", (int)length, name).text);
}

const layer *layers_find(const nib_model *model, const char *name) {
    const layer *found = find_stem(model->layers, model->layer_count, name, "");
    for (int i = 0; !found && i < NIB_COUNT(anchors); i++)
        found = find_stem(model->layers, model->layer_count, name, anchors[i].suffix);
    if (!found)
        found = find_stem(model->layers, model->layer_count, name, "_weight");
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

/* The tool that wrote a quantised layer which Nibble cannot read, by its config or its tensors. */
static const char *foreign_tool(layer *l) {
    static const struct {
        const char *suffix, *tool;
    } marks[] = {{".weight.absmax", "bitsandbytes"},
                 {".SCB", "bitsandbytes"},
                 {"._weight_qdata", "torchao"},
                 {".biases", "mlx"}};
    for (int i = 0; i < NIB_COUNT(marks); i++)
        if (layer_part(l, marks[i].suffix))
            return marks[i].tool;
    if (!strcmp(l->codes->type->name, "U32") && layer_part(l, ".scales"))
        return "mlx";
    return tensor_is(l->codes, DTYPES_FLOAT) ? NULL : l->model->config.foreign;
}

static nib_status describe(const anchor *kind, layer *l) {
    const model_config *config = &l->model->config;
    NIB_TRY(check_refusal(&config->unknown));
    const char *tool = foreign_tool(l);
    if (tool) {
        l->convention = tool;
        return UNSUPPORTED("it is quantised by %s, whose formats are not supported",
                           strcmp(tool, "mlx") ? tool : "MLX");
    }
    bool quantised = !tensor_is(l->codes, DTYPES_FLOAT);
    if (quantised)
        NIB_TRY(check_refusal(&config->unsupported));
    if (quantised || kind->describe == describe_packed_weight || kind->describe == describe_qweight)
        NIB_TRY(describe_quantised(kind->describe, l));
    else
        NIB_TRY(kind->describe(l));
    if (kind->describe == describe_gpt_oss)
        return NIB_OK;
    l->bias = layer_part(l, ".bias");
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

/* GGUF's layers have no `kind`, and may have no suffix. */
static nib_status add_layer(nib_model *model, const anchor *kind, const tensor *t) {
    size_t length = stem_length(t->name, kind ? kind->suffix : ".weight");
    layer *l = &model->layers[model->layer_count++];
    *l = (layer){.name = length ? strndup(t->name, length) : strdup(t->name),
                 .model = model,
                 .convention = "unknown",
                 .experts = 1,
                 .codes = t};
    CHECK_ALLOCATED(l->name);
    return layer_keep_refusal(l, kind ? describe(kind, l) : describe_gguf(l));
}

static nib_status add_layer_of(nib_model *model, const tensor *t) {
    if (model->is_gguf)
        return t->name[0] && gguf_holds_a_layer(t) ? add_layer(model, NULL, t) : NIB_OK;
    for (const anchor *kind = anchors; kind < anchors + NIB_COUNT(anchors); kind++)
        if (stem_length(t->name, kind->suffix) && holds_a_layer(model, kind, t))
            return add_layer(model, kind, t);
    return NIB_OK;
}

/* The first `sorted` layers are those that have weights. Other models than AWQ's may have a
 * parameter of their own that is called "scales". */
static nib_status add_orphan_of(nib_model *model, int64_t sorted, const tensor *t) {
    int kinds = NIB_COUNT(orphans) - (model->config.method != METHOD_AWQ);
    for (const anchor *kind = orphans; kind < orphans + kinds; kind++)
        if (stem_length(t->name, kind->suffix))
            return find_stem(model->layers, sorted, t->name, kind->suffix)
                       ? NIB_OK
                       : add_layer(model, kind, t);
    return NIB_OK;
}

/* Sorts the layers. Two of one name become one that is refused. */
static nib_status merge_namesakes(nib_model *model) {
    layers_sort(model->layers, model->layer_count);
    nib_status status = NIB_OK;
    int64_t kept = 0;
    for (layer *l = model->layers; l < model->layers + model->layer_count; l++) {
        layer *last = kept ? &model->layers[kept - 1] : NULL;
        if (!last || compare_layers(last, l) != 0) {
            model->layers[kept++] = *l;
            continue;
        }
        if (!last->unsupported && status == NIB_OK)
            status = layer_keep_refusal(last, TENSOR_ERROR(l->codes,
                                                           "%s holds the weights of the same layer",
                                                           last->codes->name));
        free(l->name);
        free(l->unsupported);
    }
    model->layer_count = kept;
    return status;
}

nib_status layers_discover(nib_model *model) {
    /* A tensor makes at most one listed layer, and that one gathered and one joined layer. */
    model->layers = calloc(3 * (size_t)model->tensor_count + 1, sizeof(layer));
    CHECK_ALLOCATED(model->layers);
    model->config.conv1d |= !model->config.schemes[0].exact && has_conv1d(model);
    for (int64_t i = 0; i < model->tensor_count; i++)
        NIB_TRY(add_layer_of(model, &model->tensors[i]));

    int64_t sorted = model->layer_count;
    layers_sort(model->layers, sorted);
    for (int64_t i = 0; i < model->tensor_count && !model->is_gguf; i++)
        NIB_TRY(add_orphan_of(model, sorted, &model->tensors[i]));
    NIB_TRY(merge_namesakes(model));
    NIB_TRY(layers_claim_tensors(model));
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
