/* Accounts for every tensor under a layer's name: the layer reads it, or it is known to leave the
 * layer's product alone, or it refuses the layer. */
#include <fnmatch.h>

#include "layer.h"

/* Calibration for activations and caches that Nibble keeps at full precision. */
bool tensor_is_calibration(const tensor *t) {
    const char *word = last_word(t->name);
    if (is_listed("q_scale k_scale v_scale kv_scale q_zero_point k_zero_point v_zero_point "
                  "prob_scale prob_output_scale",
                  word))
        return true;
    /* A vector of such a name could as well scale each channel. */
    return t->count == 1 &&
           is_listed(
               "input_scale input_scale_2 input_global_scale input_zero_point input_scale_ub "
               "activation_scale act_scale output_scale output_global_scale output_zero_point",
               word);
}

static bool is_all_zero(const tensor *t) {
    for (size_t i = 0; i < t->bytes; i++)
        if (t->data[i])
            return false;
    return true;
}

/* `part` is what follows the layer's name. */
static bool leaves_product_alone(const layer *l, const tensor *t, const char *part) {
    bool plain = tensor_is(l->codes, DTYPES_FLOAT);
    if (tensor_is_calibration(t) || is_listed("k_bias v_bias weight_shape", part))
        return true;
    if (plain && l->model->config.uncompressed &&
        is_listed("weight_scale weight_global_scale weight_zero_point weight_g_idx", part))
        return true;
    if (!strcmp(part, "weight_zero_point"))
        return is_all_zero(t);
    /* GGUF's names are flat: cls.output.weight is no part of the layer cls. */
    if (l->model->is_gguf && strchr(part, '.'))
        return strncmp(part, "weight.", strlen("weight.")) != 0;
    /* Routers, embeddings and heads have parameters that the model applies around the product. */
    static const char around[] =
        "@(tid2eid|global_scale|logit_scale|embed_norm.*|eoi_embedding|additional_*)";
    return !nib_recipe_quantizes(l->name) &&
           (!fnmatch("*_bias", part, 0) || (plain && !fnmatch(around, part, FNM_EXTMATCH)));
}

static nib_status claim(layer *l, tensor *t) {
    /* Of nested layers, the innermost owns it. */
    if (!t->layer || strlen(t->layer) < strlen(l->name))
        t->layer = l->name;
    for (int i = 0; i < l->part_count; i++)
        if (l->parts[i] == t)
            return NIB_OK;
    if (l->unsupported || t == l->codes ||
        leaves_product_alone(l, t, t->name + strlen(l->name) + 1))
        return NIB_OK;
    return layer_keep_refusal(
        l, UNSUPPORTED("tensor %s is not understood, and may change the result", t->name));
}

/* In order of name, the tensors that start with the layer's name and separator are neighbours. */
static nib_status claim_tensors(nib_model *model, layer *l) {
    size_t length = strlen(l->name);
    const char *separator = l->codes->name + length;
    separator = *separator ? separator : model->is_gguf ? "." : "_";
    int64_t start = l->codes - model->tensors;
    NIB_TRY(claim(l, &model->tensors[start]));
    for (int step = -1; step <= 1; step += 2) {
        for (int64_t i = start + step; i >= 0 && i < model->tensor_count; i += step) {
            tensor *t = &model->tensors[i];
            if (strncmp(t->name, l->name, length) != 0 || t->name[length] != *separator)
                break;
            NIB_TRY(claim(l, t));
        }
    }
    return NIB_OK;
}

nib_status layers_claim_tensors(nib_model *model) {
    for (int64_t i = 0; i < model->layer_count; i++)
        NIB_TRY(claim_tensors(model, &model->layers[i]));
    for (const tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++)
        if (t->layer)
            layers_search(model->layers, model->layer_count, t->layer)->bytes += (int64_t)t->bytes;
    return NIB_OK;
}
