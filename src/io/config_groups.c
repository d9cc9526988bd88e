/* The settings of compressed-tensors and ModelOpt, which list groups of layers with a scheme each.
 */
#include <strings.h>

#include "config.h"
#include "store.h"

/* The tensors' own types and shapes say what most of these do. */
#define ARGUMENT_KEYS                                                                              \
    "num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype "    \
    "zp_dtype observer observer_kwargs "

/* Nibble quantises no output, and an input only when its caller asks. */
static void check_group(const json_t *group, const char *known, refusal *why) {
    check_keys(group, known, why, why);
    check_keys(value_at(group, "input_activations"), ARGUMENT_KEYS, why, why);
    check_keys(value_at(group, "output_activations"), ARGUMENT_KEYS, why, why);
    check_keys(value_at(group, "weights"),
               "num_bits# type=int|float symmetric? group_size# dynamic=false "
               "strategy=tensor|channel|group|block|tensor_group "
               "actorder=weight|static|group|dynamic|true|false " ARGUMENT_KEYS,
               why, why);
}

/* ---- compressed-tensors ---- */

/* NONE if the arguments describe no format of Nibble's. */
static nib_format format_of(const json_t *arguments) {
    int32_t bits = count_at(arguments, "num_bits"), group = count_at(arguments, "group_size");
    if (!text_is(arguments, "type", "float"))
        return integer_format(bits);
    if (bits == 4)
        return group == 16 ? NIB_NVFP4 : group == 32 ? NIB_MXFP4 : NIB_FORMAT_NONE;
    bool exponents = text_is(arguments, "scale_dtype", "torch.uint8");
    return bits != 8 ? NIB_FORMAT_NONE : exponents && group == 32 ? NIB_MXFP8 : NIB_FP8;
}

/* `owner` has the key "format". */
static void read_format(const json_t *owner, const json_t *weights, scheme *to) {
    const char *name = text_at(owner, "format");
    const stored_format *stored = stored_format_named(name);
    int32_t bits = count_at(weights, "num_bits");
    nib_format format = to->encoding.format = format_of(weights);
    to->one_to_a_byte = is_listed("int-quantized naive-quantized", name);
    if (stored && !integer_bits(stored->format)) {
        to->encoding.format = stored->format;
        if (bits && bits != stored->bits)
            refuse_value(&to->unsupported, weights, "num_bits");
    } else if (value_at(owner, "format") && !stored && !to->one_to_a_byte &&
               !is_listed("mixed-precision dense", name)) {
        refuse_value(&to->unsupported, owner, "format");
    } else if (text_is(weights, "type", "float")) {
        if (!format)
            refuse_value(&to->unsupported, weights, "num_bits");
    } else if (!format && (!strcmp(name, "int-quantized") || (to->one_to_a_byte && bits))) {
        to->encoding.format = NIB_INT8; /* which holds any narrower integer */
    } else {
        read_integer_bits(bits, to);
    }
}

static scheme read_group(const json_t *settings, const json_t *group) {
    const json_t *weights = value_at(group, "weights");
    const json_t *inputs = value_at(group, "input_activations");
    scheme result = {.input_format = format_of(inputs)};
    if (!json_is_false(json_object_get(inputs, "symmetric")))
        result.acts = acts_of(result.input_format, count_at(inputs, "group_size"));
    read_format(value_at(group, "format") ? group : settings, weights, &result);
    check_group(group, "targets weights input_activations output_activations format",
                &result.unsupported);
    nib_encoding *encoding = &result.encoding;
    encoding->group =
        text_is(weights, "strategy", "tensor channel") ? -1 : count_at(weights, "group_size");
    encoding->group_rows = text_is(weights, "strategy", "channel group");
    read_block(weights, "block_structure", &result);
    if (json_is_false(json_object_get(weights, "symmetric")))
        encoding->flags |= NIB_HAS_ZERO_POINTS;
    if (text_is(weights, "actorder", "group dynamic"))
        encoding->flags |= NIB_HAS_COLUMN_ORDER;
    return result;
}

/* A transform of the weights alone has been applied to them. Any other runs with the model. */
static void check_transforms(const json_t *transforms, refusal *why) {
    check_keys(transforms, "config_groups", why, why);
    const char *name;
    json_t *group, *use;
    size_t index;
    json_object_foreach(value_at(transforms, "config_groups"), name, group) {
        bool fused = json_is_array(json_object_get(group, "apply"));
        json_array_foreach(json_object_get(group, "apply"), index, use) {
            fused &= text_is(use, "location", "weight_input weight_output");
        }
        if (!fused)
            refuse(why,
                   "the config's transform_config \"%.*s\" rotates activations, which is not "
                   "supported",
                   quoted_length(name), name);
    }
}

nib_status read_compressed_tensors(const json_t *settings, model_config *config) {
    check_settings(settings,
                   "quant_method version format config_groups ignore kv_cache_scheme "
                   "quantization_status=initialized|calibration|frozen|compressed|decompressed "
                   "global_compression_ratio sparsity_config transform_config run_compressed "
                   "dequantize use_optimized_inference provider attention_input_activations "
                   "fp8_dtype_flavor packed_modules_mapping",
                   config);
    check_transforms(value_at(settings, "transform_config"), &config->unknown);
    config->uncompressed = text_is(settings, "format", "dense") ||
                           (value_at(settings, "quantization_status") &&
                            !text_is(settings, "quantization_status", "compressed"));
    const char *name;
    json_t *group, *target;
    size_t index;
    json_object_foreach(value_at(settings, "config_groups"), name, group) {
        /* A list is the targets of a preset, whose scheme the tensors must tell. */
        scheme own = read_group(settings, json_is_array(group) ? NULL : group);
        if (!json_is_array(group) && !value_at(group, "weights")) {
            check_group(group, "targets input_activations output_activations format",
                        &config->unknown);
            continue;
        }
        NIB_TRY(add_scheme(config, &own));
        json_array_foreach(json_object_get(group, "targets"), index, target) {
            NIB_TRY(add_named_scheme(config, &own, json_string_value(target)));
        }
    }
    scheme implied = read_group(settings, NULL);
    return config->scheme_count ? NIB_OK : add_scheme(config, &implied);
}

/* ---- ModelOpt ---- */

/* A pre_quant_scale, and the low-rank branch, are tensors that refuse their own layers. */
#define ALGORITHM_KEYS                                                                             \
    "quant_algo group_size# has_zero_point=false pre_quant_scale lora_rank effective_bits "        \
    "packing block_payload_bytes "
#define MODELOPT_KEYS                                                                              \
    ALGORITHM_KEYS                                                                                 \
    "quant_method quant_library quant_type producer config_groups packed_modules_mapping "         \
    "quantized_layers ignore exclude_modules kv_cache_scheme kv_cache_quant_algo "                 \
    "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported "

static scheme read_algorithm(const json_t *settings) {
    static const struct {
        const char *name;
        nib_format format, acts;
    } algorithms[] = {
        {"NVFP4", NIB_NVFP4, NIB_NVFP4},
        {"NVFP4_AWQ", NIB_NVFP4, NIB_NVFP4},
        {"W4A16_NVFP4", NIB_NVFP4},
        {"MXFP4", NIB_MXFP4, NIB_MXFP4},
        {"W4A16_MXFP4", NIB_MXFP4},
        {"W4A8_MXFP4_FP8", NIB_MXFP4, NIB_FP8},
        {"MXFP8", NIB_MXFP8, NIB_MXFP8},
        {"FP8", NIB_FP8, NIB_FP8},
        {"FP8_PER_CHANNEL_PER_TOKEN", NIB_FP8, NIB_FP8},
        {"FP8_PB_WO", NIB_FP8},
        {"W8A16", NIB_INT8},
        {"W8A8_SQ_PER_CHANNEL", NIB_INT8, NIB_INT8},
        {"MIXED_PRECISION"},
    };
    const char *name = text_at(settings, "quant_algo");
    for (int i = 0; i < NIB_COUNT(algorithms); i++) {
        if (strcasecmp(name, algorithms[i].name) != 0)
            continue;
        int32_t block = strcasecmp(name, "FP8_PB_WO") ? 0 : count_at(settings, "group_size");
        nib_format format = algorithms[i].format, acts = algorithms[i].acts;
        return (scheme){
            {format, block, block}, acts == format ? NIB_FORMAT_NONE : acts, .acts = {acts}};
    }
    scheme other = {0};
    if (value_at(settings, "quant_algo"))
        refuse_value(&other.unsupported, settings, "quant_algo");
    return other;
}

nib_status read_modelopt(const json_t *settings, model_config *config) {
    check_settings(settings, MODELOPT_KEYS "quantization", config);
    if (value_at(settings, "quantization")) {
        settings = value_at(settings, "quantization");
        check_settings(settings, MODELOPT_KEYS, config);
    }
    const char *name;
    json_t *value;
    scheme common = read_algorithm(settings);
    /* The groups restate the algorithms for readers of compressed-tensors. */
    json_object_foreach(value_at(settings, "config_groups"), name, value) {
        check_group(value, ALGORITHM_KEYS "targets weights input_activations output_activations",
                    &common.unsupported);
    }
    if (common.unsupported.text[0])
        refuse(&config->unsupported, "%s", common.unsupported.text);
    NIB_TRY(add_scheme(config, &common));
    json_object_foreach(value_at(settings, "quantized_layers"), name, value) {
        scheme own = read_algorithm(value);
        check_keys(value, ALGORITHM_KEYS, &own.unsupported, &own.unsupported);
        NIB_TRY(add_named_scheme(config, &own, name));
    }
    return NIB_OK;
}
