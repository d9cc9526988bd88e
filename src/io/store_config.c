/* The quantization_config that describes stored layers. */
#include <stdio.h>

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

/* The targets of the group with these weights, which is added if it is new. Takes over `weights`.
 */
static json_t *targets_for(json_t *groups, const char *format, json_t *weights) {
    const char *key;
    json_t *group;
    json_object_foreach(groups, key, group) {
        if (json_equal(json_object_get(group, "weights"), weights)) {
            json_decref(weights);
            return json_object_get(group, "targets");
        }
    }
    char name[32];
    snprintf(name, sizeof name, "group_%zu", json_object_size(groups));
    group = json_pack("{s:[], s:s, s:o, s:n}", "targets", "format", format, "weights", weights,
                      "input_activations");
    return json_object_set_new(groups, name, group) ? NULL : json_object_get(group, "targets");
}

json_t *store_config(const char *const *names, const nib_encoding *encodings, int64_t count,
                     bool reciprocal) {
    json_t *groups = json_object(), *ignored = json_array(), *config = NULL;
    const char *format = "dense";
    bool failed = false, modelopt = false;
    for (int64_t i = 0; i < count; i++) {
        const stored_format *how = stored_format_of(encodings[i].format);
        json_t *list =
            how ? targets_for(groups, how->name, spell_weights(how, &encodings[i])) : ignored;
        failed |= json_array_append_new(list, json_string(names[i])) != 0;
        format = how ? how->name : format;
        modelopt |= encodings[i].format == NIB_NVFP4 && !reciprocal;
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
