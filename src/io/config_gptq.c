/* The settings of GPTQ, AWQ and AutoRound: one scheme, and a table of exceptions to it. */
#include <strings.h>

#include "config.h"

/* How the weights were calibrated, and which kernels once ran them. */
#define CALIBRATION_KEYS                                                                           \
    "act_group_aware damp_auto_increment damp_percent fallback foem gptaq hessian mse smooth "     \
    "smoother true_sequential tokenizer model_seqlen pad_token_id cache_block_outputs "            \
    "module_name_preceding_first_block modules_in_block_to_quantize modules_to_not_convert "       \
    "model_name_or_path model_file_base_name max_input_length disable_exllama use_exllama "        \
    "use_cuda_fp16 exllama_config parallel_packing hyb_act group_aware_reordering failsafe "
#define SCHEME_KEYS "bits# group_size# sym? desc_act? static_groups? data_type=int "

/* An exception's own value, or else the common one. */
static const json_t *owner_of(const json_t *own, const json_t *common, const char *key) {
    return value_at(own, key) ? own : common;
}

static const json_t *inherited(const json_t *own, const json_t *common, const char *key) {
    return value_at(owner_of(own, common, key), key);
}

static scheme read_integers(const json_t *own, const json_t *common, model_config *config) {
    scheme result = {.encoding.group = count_of(inherited(own, common, "group_size"))};
    read_integer_bits(count_of(inherited(own, common, "bits")), &result);
    if (json_is_true(inherited(own, common, "desc_act")) &&
        !json_is_true(inherited(own, common, "static_groups")))
        result.encoding.flags = NIB_HAS_COLUMN_ORDER;
    const json_t *symmetric = inherited(own, common, "sym");
    config->some_symmetric |= json_is_true(symmetric);
    config->some_asymmetric |= json_is_false(symmetric);
    return result;
}

/* GPTQModel's exceptions, by regular expression. */
static nib_status read_dynamic(const json_t *settings, model_config *config) {
    const char *pattern;
    json_t *exception;
    json_object_foreach(value_at(settings, "dynamic"), pattern, exception) {
        if (!strncmp(pattern, "-:", 2)) /* left unquantised */
            continue;
        scheme own = read_integers(exception, settings, config);
        check_keys(exception, SCHEME_KEYS CALIBRATION_KEYS AUTOROUND_KEYS, &own.unsupported,
                   &own.unsupported);
        NIB_TRY(add_scheme(config, &own));
    }
    return NIB_OK;
}

/* The label has two keys and may be in two files. A wrong guess moves every weight by a step. */
static void read_version(const json_t *settings, const char *key, model_config *config) {
    config->gptq_v1 |= !strcasecmp(text_at(settings, key), "gptq");
    config->gptq_v2 |= !strcasecmp(text_at(settings, key), "gptq_v2");
    if (config->gptq_v1 && config->gptq_v2)
        refuse(&config->unsupported,
               "the settings give both gptq and gptq_v2 as the checkpoint_format or format");
}

nib_status read_gptq(const json_t *settings, model_config *config) {
    check_settings(
        settings,
        "quant_method checkpoint_format=gptq|gptq_v2 format=gptq|gptq_v2 backend "
        "is_marlin_format=false " SCHEME_KEYS CALIBRATION_KEYS GPTQMODEL_KEYS AUTOROUND_KEYS,
        config);
    read_version(settings, "checkpoint_format", config);
    read_version(settings, "format", config);
    const json_t *tools = value_at(value_at(settings, "meta"), "quantizer");
    for (size_t i = 0; i < list_size(tools); i++) {
        const char *tool = json_string_value(list_item(tools, i));
        config->gptqmodel |= tool && strstr(tool, "gptqmodel");
    }

    scheme common = read_integers(NULL, settings, config);
    NIB_TRY(add_scheme(config, &common));
    return read_dynamic(settings, config);
}

nib_status read_awq(const json_t *settings, model_config *config) {
    check_settings(
        settings,
        "quant_method version=gemm format=gemm checkpoint_format=gemm zero_point? w_bit# "
        "q_group_size# do_fuse fuse_max_seq_len modules_to_fuse pack_method=reorder "
        "backend export " SCHEME_KEYS CALIBRATION_KEYS GPTQMODEL_KEYS AUTOROUND_KEYS,
        config);
    if (text_is(settings, "backend", "llm-awq llm_awq"))
        refuse_value(&config->unsupported, settings, "backend");
    bool old_keys = value_at(settings, "w_bit") != NULL;
    scheme common = {.encoding.group =
                         count_at(settings, old_keys ? "q_group_size" : "group_size")};
    read_integer_bits(count_at(settings, old_keys ? "w_bit" : "bits"), &common);
    /* Quark's codes are then signed, which shows as zero points that are off centre. */
    config->some_symmetric |= json_is_false(value_at(settings, "zero_point"));
    config->some_asymmetric |= json_is_true(value_at(settings, "zero_point"));
    NIB_TRY(add_scheme(config, &common));
    return read_dynamic(settings, config);
}

/* ---- AutoRound ---- */

static scheme read_data_type(const json_t *own, const json_t *common, model_config *config) {
    const json_t *owner = owner_of(own, common, "data_type");
    int32_t bits = count_of(inherited(own, common, "bits"));
    if (!value_at(owner, "data_type") || text_is(owner, "data_type", "int int_sym int_asym"))
        return read_integers(own, common, config);
    scheme result = {0};
    if (text_is(owner, "data_type", "mx_fp mx_fp_rceil mx_fp4 mx_fp8 mx_fp4e2m1 mx_fp8e4m3"))
        result.encoding.format = bits == 4 ? NIB_MXFP4 : bits == 8 ? NIB_MXFP8 : NIB_FORMAT_NONE;
    else if (text_is(owner, "data_type", "nv_fp nv_fp4") && bits == 4)
        result.encoding.format = NIB_NVFP4;
    else if (text_is(owner, "data_type", "fp fp8 fp8_e4m3") && bits == 8)
        result.encoding.format = NIB_FP8;
    if (!result.encoding.format)
        refuse(&result.unsupported, "the config's data_type \"%.*s\" of %d bits is not supported",
               quoted_length(text_at(owner, "data_type")), text_at(owner, "data_type"), bits);
    return result;
}

/* Integers are packed as GPTQ's version 1 or 2, or as AWQ. Floats are in compressed-tensors'
 * layouts. Early versions called the packing their backend. */
static void read_packing(const json_t *settings, model_config *config) {
    const char *key = value_at(settings, "packing_format") ? "packing_format" : "backend";
    config->gptq_v2 = text_is(settings, key, "auto_round auto_round:gptqmodel");
    config->method =
        text_is(settings, key, "auto_round:auto_awq auto_round:awq") ? METHOD_AWQ : METHOD_GPTQ;
    if (value_at(settings, key) && !config->gptq_v2 && config->method != METHOD_AWQ &&
        !text_is(settings, key,
                 "auto auto_round:auto_gptq auto_round:gptq auto_round:gptq:exllamav2 "
                 "auto_round:llm_compressor auto_round:fp8_static auto_round:fp8"))
        refuse_value(&config->unsupported, settings, key);
}

nib_status read_autoround(const json_t *settings, model_config *config) {
    check_settings(
        settings,
        "quant_method packing_format backend extra_config bits# group_size sym? data_type "
        "fmt=e4m3 activation_scheme weight_block_size ignored_layers "
        "modules_to_not_convert " AUTOROUND_KEYS,
        config);
    read_packing(settings, config);
    scheme common = read_data_type(NULL, settings, config);
    NIB_TRY(add_scheme(config, &common));
    const char *name;
    json_t *exception;
    json_object_foreach(value_at(settings, "extra_config"), name, exception) {
        if (count_at(exception, "bits") >= 16) /* left unquantised */
            continue;
        scheme own = read_data_type(exception, settings, config);
        check_keys(exception, "bits# group_size sym? data_type " AUTOROUND_KEYS, &own.unsupported,
                   &own.unsupported);
        NIB_TRY(add_named_scheme(config, &own, name));
    }
    return NIB_OK;
}
