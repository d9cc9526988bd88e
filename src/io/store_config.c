/* The quantization_config that describes stored layers. */
#include "store.h"

static json_t *spell_weights(const stored_format *how, const nib_encoding *encoding) {
    int group = how->block ? how->block : encoding->group;
    bool blocks = encoding->group_rows > 1;
    const char *strategy = blocks ? "block" : group ? how->strategy : "channel";
    return json_pack("{s:i, s:s, s:b, s:s, s:o?, s:o*, s:b, s:s*, s:s*}", "num_bits", how->bits,
                     "type", integer_bits(how->format) ? "int" : "float", "symmetric",
                     !(encoding->flags & NIB_HAS_ZERO_POINTS), "strategy", strategy, "group_size",
                     group && !blocks ? json_integer(group) : NULL, "block_structure",
                     blocks ? json_pack("[ii]", encoding->group_rows, group) : NULL, "dynamic",
                     false, "scale_dtype", how->torch_dtype, "actorder",
                     encoding->flags & NIB_HAS_COLUMN_ORDER ? "group" : NULL);
}

/* The two static formats that compressed-tensors has with a plain input_scale; else null. */
static json_t *spell_input(nib_format format) {
    if (format != NIB_FP8 && format != NIB_INT8)
        return json_null();
    return json_pack("{s:i, s:s, s:b, s:s, s:b}", "num_bits", 8, "type",
                     format == NIB_FP8 ? "float" : "int", "symmetric", true, "strategy", "tensor",
                     "dynamic", false);
}

static bool same_at(const json_t *a, const json_t *b, const char *key) {
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

/* The targets of the layer's group, which is added if it is new. */
static json_t *targets_for(json_t *groups, const stored_format *how, const nib_stored_layer *l) {
    json_t *own = json_pack("{s:[], s:s, s:o, s:o}", "targets", "format", how->name, "weights",
                            spell_weights(how, &l->encoding), "input_activations",
                            spell_input(l->input_format));
    const char *key;
    json_t *group;
    json_object_foreach(groups, key, group) {
        if (same_at(group, own, "weights") && same_at(group, own, "input_activations")) {
            json_decref(own);
            return json_object_get(group, "targets");
        }
    }
    phrase name = phrase_of("group_%zu", json_object_size(groups));
    return json_object_set_new(groups, name.text, own) ? NULL : json_object_get(own, "targets");
}

json_t *store_config(const nib_stored_layer *layers, int64_t count, bool reciprocal) {
    json_t *groups = json_object(), *ignored = json_array(), *config = NULL;
    const char *format = "dense";
    bool failed = false, modelopt = false;
    for (int64_t i = 0; i < count; i++) {
        const nib_stored_layer *l = (const void *)((const char *)layers + i * layers->size);
        const stored_format *how = stored_format_of(l->encoding.format);
        json_t *list = how ? targets_for(groups, how, l) : ignored;
        failed |= json_array_append_new(list, json_string(l->name)) != 0;
        format = how ? how->name : format;
        modelopt |= l->encoding.format == NIB_NVFP4 && !reciprocal;
    }
    bool mixed = json_object_size(groups) > 1;
    if (!failed && modelopt)
        config = json_pack("{s:s, s:s, s:O}", "quant_method", "modelopt", "quant_algo",
                           mixed ? "MIXED_PRECISION" : "NVFP4", "ignore", ignored);
    else if (!failed)
        config = json_pack("{s:s, s:s, s:s, s:O, s:O}", "quant_method", "compressed-tensors",
                           "format", mixed ? "mixed-precision" : format, "quantization_status",
                           "compressed", "config_groups", groups, "ignore", ignored);
    json_decref(groups);
    json_decref(ignored);
    return config;
}
