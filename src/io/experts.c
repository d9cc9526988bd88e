/* Mixtures of experts. Layers that are one expert each are gathered, and gate and up are joined, so
 * that every convention offers the two stacked layers that GPT-OSS stores. */
#include <ctype.h>
#include <stdlib.h>

#include "layer.h"

/* What follows a block's name. The last row is only ever stored joined. */
static const struct naming {
    const char *gate, *up, *gate_up, *down;
} namings[] = {
    {".experts.gate_proj", ".experts.up_proj", ".experts.gate_up_proj", ".experts.down_proj"},
    {".experts.w1", ".experts.w3", ".experts.w13", ".experts.w2"},
    {".ffn_gate_exps", ".ffn_up_exps", ".ffn_gate_up_exps", ".ffn_down_exps"},
    {NULL, NULL, ".mlp1", ".mlp2"},
};

static phrase renamed(const char *name, size_t kept, const char *suffix) {
    return phrase_of("%.*s%s", (int)kept, name, suffix);
}

/* ---- Gathering ---- */

/* Where the number of the expert starts in a layer's name; NULL if it has none. */
static const char *expert_number(const char *name) {
    const char *at = strstr(name, "experts.");
    return at && isdigit((unsigned char)at[strlen("experts.")]) ? at + strlen("experts.") : NULL;
}

/* Takes the shape and encoding of `first`. The name is NULL if memory ran out. */
static layer *add_gathered(nib_model *model, const char *name, const layer *first) {
    layer *gathered = &model->layers[model->layer_count + model->gathered_count++];
    *gathered = (layer){.name = strdup(name),
                        .model = model,
                        .convention = first->convention,
                        .encoding = first->encoding,
                        .acts = first->acts,
                        .n = first->n,
                        .k = first->k,
                        .bias = first->bias};
    return gathered;
}

/* An expert that calibration never reached has its columns in order, while the others do not. */
static nib_status admit(layer *gathered, const layer *first, const layer *member) {
    if (member->unsupported)
        return UNSUPPORTED("%s: %s", member->name, member->unsupported);
    nib_encoding a = first->encoding, b = member->encoding;
    gathered->encoding.flags |= b.flags & NIB_HAS_COLUMN_ORDER;
    a.flags |= NIB_HAS_COLUMN_ORDER;
    b.flags |= NIB_HAS_COLUMN_ORDER;
    if (member->n != first->n || member->k != first->k || memcmp(&a, &b, sizeof a) != 0)
        return UNSUPPORTED("%s differs from %s in shape or format", member->name, first->name);
    if ((member->bias ? member->bias->type : NULL) != (first->bias ? first->bias->type : NULL))
        return UNSUPPORTED("%s differs from %s in its bias", member->name, first->name);
    gathered->bytes += member->bytes;
    return NIB_OK;
}

/* `first` is PREFIX.0.REST, where PREFIX has `prefix` bytes. */
static nib_status collect_experts(const nib_model *model, const layer *first, int prefix,
                                  layer *gathered) {
    for (;;) {
        phrase name = phrase_of("%.*s.%d%s", prefix, first->name, gathered->experts,
                                first->name + prefix + 2);
        const layer *member = layers_search(model->layers, model->layer_count, name.text);
        if (!member)
            return NIB_OK;
        if (member->experts != 1)
            return UNSUPPORTED("%s holds several experts itself", member->name);
        NIB_TRY(admit(gathered, first, member));
        const layer **grown = (const layer **)reallocarray(
            (void *)gathered->members, (size_t)gathered->experts + 1, sizeof(const layer *));
        CHECK_ALLOCATED(grown);
        gathered->members = grown;
        grown[gathered->experts++] = member;
    }
}

static nib_status gather_from(nib_model *model, const layer *first) {
    const char *number = expert_number(first->name);
    if (!number || strncmp(number, "0.", 2) != 0)
        return NIB_OK;
    int prefix = (int)(number - first->name) - 1;
    layer *gathered = add_gathered(model, renamed(first->name, prefix, number + 1).text, first);
    CHECK_ALLOCATED(gathered->name);
    return layer_keep_refusal(gathered, collect_experts(model, first, prefix, gathered));
}

/* Gathering stops at the first absent number, so an expert past it would be left out. */
static nib_status check_no_gap(nib_model *model, const layer *member) {
    const char *number = expert_number(member->name);
    if (!number)
        return NIB_OK;
    char *rest;
    long expert = strtol(number, &rest, 10);
    layer *gathered = layers_search(model->layers + model->layer_count, model->gathered_count,
                                    renamed(member->name, number - member->name - 1, rest).text);
    if (!gathered || gathered->unsupported || expert < gathered->experts)
        return NIB_OK;
    return layer_keep_refusal(gathered, UNSUPPORTED("expert %d is missing", gathered->experts));
}

/* ---- Joining gate and up ---- */

static bool same_column_order(const layer *a, const layer *b) {
    if (!a->group_index || !b->group_index)
        return a->group_index == b->group_index;
    for (int64_t k = 0; k < a->k; k++)
        if (tensor_integer(a->group_index, k) != tensor_integer(b->group_index, k))
            return false;
    return true;
}

/* Layers of one encoding may still have scales per row or per tensor, and padded rows or none. */
static nib_status check_joinable(const layer *gate, const layer *up) {
    if (!same_column_order(gate, up))
        return UNSUPPORTED("%s and %s order their columns differently, so they must be run apart",
                           gate->name, up->name);
    if ((gate->grid.rows > 1) != (up->grid.rows > 1) || gate->code_order != up->code_order ||
        gate->codes->bytes != up->codes->bytes)
        return UNSUPPORTED("%s and %s are stored differently, so they must be run apart",
                           gate->name, up->name);
    return NIB_OK;
}

static nib_status join_halves(layer *joined, const layer *gate, const layer *up) {
    joined->halves = NIB_HALVES_SPLIT;
    NIB_TRY(admit(joined, gate, gate));
    NIB_TRY(admit(joined, gate, up));
    if (gate->experts != up->experts)
        return UNSUPPORTED("%s has %d experts, but %s has %d", gate->name, gate->experts, up->name,
                           up->experts);
    for (int32_t e = 0; e < gate->experts; e++)
        NIB_TRY(check_joinable(gate->members ? gate->members[e] : gate,
                               up->members ? up->members[e] : up));
    /* No block of scales may hold rows of both halves. */
    if (gate->encoding.group_rows && gate->n % gate->encoding.group_rows != 0)
        joined->encoding.group_rows = kernel_group(gate->n);
    joined->n = 2 * gate->n;
    joined->experts = gate->experts;
    joined->gate_and_up = malloc(2 * sizeof(layer));
    CHECK_ALLOCATED(joined->gate_and_up);
    joined->gate_and_up[0] = *gate;
    joined->gate_and_up[1] = *up;
    return NIB_OK;
}

/* `gate` is one of `count` sorted layers, among which its other half is sought. */
static nib_status join_from(nib_model *model, const layer *gate, layer *layers, int64_t count) {
    for (const struct naming *names = namings; names->gate; names++) {
        size_t block = stem_length(gate->name, names->gate);
        if (!block)
            continue;
        const layer *up = layers_search(layers, count, renamed(gate->name, block, names->up).text);
        if (!up)
            continue;
        layer *joined = add_gathered(model, renamed(gate->name, block, names->gate_up).text, gate);
        CHECK_ALLOCATED(joined->name);
        return layer_keep_refusal(joined, join_halves(joined, gate, up));
    }
    return NIB_OK;
}

nib_status experts_gather(nib_model *model) {
    layer *gathered = model->layers + model->layer_count;
    for (int64_t i = 0; i < model->layer_count; i++)
        NIB_TRY(gather_from(model, &model->layers[i]));
    layers_sort(gathered, model->gathered_count);
    for (int64_t i = 0; i < model->layer_count; i++)
        NIB_TRY(check_no_gap(model, &model->layers[i]));

    /* GGUF stacks experts itself, so its halves are listed layers. */
    layer *halves = model->is_gguf ? model->layers : gathered;
    int64_t count = model->is_gguf ? model->layer_count : model->gathered_count;
    for (int64_t i = 0; i < count; i++)
        NIB_TRY(join_from(model, &halves[i], halves, count));
    layers_sort(gathered, model->gathered_count);
    return NIB_OK;
}

/* ---- Finding a block ---- */

static const layer *layer_of_block(const nib_model *model, const char *block, const char *suffix) {
    return layers_find(model, renamed(block, strlen(block), suffix).text);
}

static nib_status check_block(const nib_model *model, const layer *gate_up, const layer *down,
                              const layer *router) {
    NIB_TRY(layer_check_supported(gate_up));
    NIB_TRY(layer_check_supported(down));
    if (!gate_up->halves)
        return UNSUPPORTED("%s: layer %s: the checkpoint does not say which rows are gates",
                           model->path, gate_up->name);
    if (down->experts != gate_up->experts || down->n != gate_up->k || 2 * down->k != gate_up->n)
        return FILE_ERROR(model->path,
                          "layer %s is %d x %" PRId64 " x %" PRId64
                          ", but %s needs it to be %d x %" PRId64 " x %" PRId64,
                          down->name, down->experts, down->n, down->k, gate_up->name,
                          gate_up->experts, gate_up->k, gate_up->n / 2);
    if (router && !router->unsupported && (router->n != down->experts || router->k != down->n))
        return TENSOR_ERROR(router->codes,
                            "it routes %" PRId64 " inputs to %" PRId64
                            " experts, but there are %" PRId64 " inputs and %d experts",
                            router->k, router->n, down->n, down->experts);
    return NIB_OK;
}

nib_status experts_find(const nib_model *model, const char *block, nib_experts_info *info) {
    for (int i = 0; i < NIB_COUNT(namings); i++) {
        const layer *gate_up = layer_of_block(model, block, namings[i].gate_up);
        const layer *down = layer_of_block(model, block, namings[i].down);
        if (!gate_up || !down)
            continue;
        const layer *router = layer_of_block(model, block, ".router");
        router = router ? router
                        : layer_of_block(model, block, model->is_gguf ? ".ffn_gate_inp" : ".gate");
        NIB_TRY(check_block(model, gate_up, down, router));
        info->gate_up = gate_up - model->layers;
        info->down = down - model->layers;
        info->router = router ? router - model->layers : -1;
        return NIB_OK;
    }
    return BAD_ARGUMENT("%s has no gate, up and down experts under %s; a block's name is what "
                        "comes before \".experts\", \".mlp1\" or \".ffn_down_exps\"",
                        model->path, block);
}
