/* The settings of the methods fp8, mxfp8, fbgemm_fp8, mxfp4 and quark. */
#include "config.h"

#define BLOCK_KEYS                                                                                 \
    "weight_block_size weight_scale_method=tensor|row|block weight_scale_semantics=inverse "       \
    "format=float8_e4m3fn|fp8 fmt=e4m3|float8_e4m3fn "

/* The format is left to the tensors, because DeepSeek-V4 has FP4 experts under this method. */
nib_status read_fp8(const json_t *settings, model_config *config) {
    check_settings(
        settings,
        "quant_method activation_scheme scale_fmt=ue8m0|float|float32 ignored_layers "
        "modules_to_not_convert modules_to_convert dequantize expert_dtype=fp8|fp4 "
        "kv_cache_scheme weight_per_tensor act_per_tensor bits=8 group_size sym=true "
        "desc_act=false data_type=fp|fp8 checkpoint_format=float8_e4m3fn|fp8 "
        "extra_config export packed_modules_mapping " BLOCK_KEYS GPTQMODEL_KEYS AUTOROUND_KEYS,
        config);
    /* DeepSeek's weight_scale_inv multiplies, despite its name. GPTQModel's divides. */
    config->scales_divide |=
        value_at(settings, "weight_scale_semantics") || value_at(settings, "weight_scale_method");
    scheme common = {0};
    read_block(settings, "weight_block_size", &common);
    if (value_at(settings, "activation_scheme") && !text_is(settings, "activation_scheme", "none"))
        common.acts = acts_of(NIB_FP8, common.encoding.group);
    NIB_TRY(add_scheme(config, &common));
    const char *pattern;
    json_t *exception;
    json_object_foreach(value_at(settings, "dynamic"), pattern, exception) {
        scheme own = {.encoding.format = NIB_FP8};
        read_block(exception, "weight_block_size", &own);
        check_keys(exception, BLOCK_KEYS "smooth smoother", &own.unsupported, &own.unsupported);
        NIB_TRY(add_scheme(config, &own));
    }
    return NIB_OK;
}

nib_status read_fbgemm(const json_t *settings, model_config *config) {
    check_settings(settings, "quant_method activation_scale_ub modules_to_not_convert", config);
    scheme rows = {.encoding = {NIB_FP8, .group = -1, .group_rows = 1}, .acts = {NIB_FP8}};
    return add_scheme(config, &rows);
}

nib_status read_mxfp4(const json_t *settings, model_config *config) {
    check_settings(settings, "quant_method modules_to_not_convert dequantize", config);
    return NIB_OK;
}

/* ---- Quark ---- */

#define TENSOR_KEYS                                                                                \
    "dtype qscheme ch_axis# group_size# block_size symmetric is_dynamic is_scale_quant "           \
    "round_method scale_type scale_format scale_calculation_mode zero_point_type observer_cls "    \
    "mx_element_dtype is_mx_scale_constraint enable_buffer_reuse max_input_numel "

/* A list quantises in stages. NVFP4's second stage quantises the scales of its first. */
static nib_format quark_format(const json_t *stages) {
    const json_t *first = list_item(stages, 0), *second = list_item(stages, 1);
    int32_t group = count_at(first, "group_size");
    bool exponents = text_is(first, "scale_format", "e8m0");
    if (second)
        return json_array_size(stages) == 2 && text_is(first, "dtype", "fp4") && group == 16 &&
                       text_is(second, "dtype", "fp8_e4m3") &&
                       json_is_true(value_at(second, "is_scale_quant"))
                   ? NIB_NVFP4
                   : NIB_FORMAT_NONE;
    if (text_is(first, "dtype", "fp4"))
        return group == 32 ? NIB_MXFP4 : NIB_FORMAT_NONE;
    if (text_is(first, "dtype", "fp8_e4m3"))
        return exponents && group == 32 ? NIB_MXFP8 : NIB_FP8;
    /* Quark transposes integers that have groups. */
    return text_is(first, "dtype", "int8") && !text_is(first, "qscheme", "per_group")
               ? NIB_INT8
               : NIB_FORMAT_NONE;
}

static void check_stages(const json_t *stages, const char *known, refusal *why) {
    for (size_t i = 0; i < list_size(stages); i++)
        check_keys(list_item(stages, i), known, why, why);
}

static nib_status add_quark_scheme(const json_t *layer_settings, const char *name,
                                   model_config *config) {
    const json_t *stages = value_at(layer_settings, "weight"), *weight = list_item(stages, 0);
    scheme own = {{quark_format(stages)}, quark_format(value_at(layer_settings, "input_tensors"))};
    const json_t *input = list_item(value_at(layer_settings, "input_tensors"), 0);
    if (!json_is_false(json_object_get(input, "symmetric")))
        own.acts = acts_of(own.input_format, count_at(input, "group_size"));
    refusal *why = stages ? &own.unsupported : &config->unknown;
    check_keys(layer_settings, "weight input_tensors output_tensors target_device", why, why);
    check_stages(value_at(layer_settings, "input_tensors"), TENSOR_KEYS, why);
    check_stages(value_at(layer_settings, "output_tensors"), TENSOR_KEYS, why);
    if (!stages)
        return NIB_OK;
    if (!own.encoding.format)
        refuse_value(why, weight, "dtype");
    check_stages(stages,
                 "qscheme=per_tensor|per_channel|per_group|per_block "
                 "scale_format=e8m0|e4m3|float32 " TENSOR_KEYS,
                 why);
    bool per_channel = text_is(weight, "qscheme", "per_channel");
    if (per_channel || text_is(weight, "qscheme", "per_group")) {
        if (per_channel != (count_at(weight, "ch_axis") == 0))
            refuse_value(why, weight, "ch_axis");
        own.encoding.group = per_channel ? -1 : count_at(weight, "group_size");
        own.encoding.group_rows = 1;
    }
    if (own.encoding.format == NIB_MXFP4 && !text_is(weight, "scale_format", "e8m0"))
        refuse_value(why, weight, "scale_format");
    read_block(weight, "block_size", &own);
    return add_named_scheme(config, &own, name);
}

/* Most algorithms only choose better weights. So does a rotation, if none of it runs online. */
static void check_algorithms(const json_t *algorithms, refusal *why) {
    for (size_t i = 0; i < list_size(algorithms); i++) {
        const json_t *one = list_item(algorithms, i);
        bool fused = json_is_false(value_at(one, "r3")) && json_is_false(value_at(one, "r4")) &&
                     !json_is_true(value_at(one, "online_r1_rotation"));
        if (!text_is(one, "name", "smooth autosmoothquant awq gptq gptaq autoround qronos") &&
            !(text_is(one, "name", "rotation") && fused))
            refuse(why,
                   "the config's algo_config \"%.*s\" runs with the model, which is not supported",
                   quoted_length(text_at(one, "name")), text_at(one, "name"));
    }
}

nib_status read_quark(const json_t *settings, model_config *config) {
    check_settings(
        settings,
        "quant_method version quant_mode exclude global_quant_config layer_quant_config "
        "layer_type_quant_config kv_cache_quant_config kv_cache_post_rope "
        "softmax_quant_spec algo_config pre_quant_opt_config export packed_modules_mapping",
        config);
    const json_t *export = value_at(settings, "export");
    check_settings(export,
                   "weight_format=real_quantized|fake_quantized pack_method=reorder|order "
                   "kv_cache_group min_kv_scale weight_merge_groups",
                   config);
    config->uncompressed = text_is(export, "weight_format", "fake_quantized");
    check_algorithms(value_at(settings, "algo_config"), &config->unknown);
    check_algorithms(value_at(settings, "pre_quant_opt_config"), &config->unknown);
    NIB_TRY(add_quark_scheme(value_at(settings, "global_quant_config"), NULL, config));
    const char *name;
    json_t *own;
    json_object_foreach(value_at(settings, "layer_quant_config"), name, own) {
        NIB_TRY(add_quark_scheme(own, name, config));
    }
    json_object_foreach(value_at(settings, "layer_type_quant_config"), name, own) {
        NIB_TRY(add_quark_scheme(own, NULL, config));
    }
    return NIB_OK;
}
