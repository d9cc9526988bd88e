/* Reading a quantisation config. Every key is read, or is known to leave the weights' meaning
 * alone, or becomes a refusal that names it:
 *
 *   an unknown method or key        refuses every layer, since it may change unquantised ones too
 *   an unsupported value of a key   refuses the quantised layers
 *   either, inside one scheme       refuses the layers of that scheme
 */
#ifndef NIB_IO_CONFIG_H
#define NIB_IO_CONFIG_H

#include "layer.h"

/* "" for anything but a string. */
static inline const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* NaN for anything but a number, which may be in quotes. */
double number_of(const json_t *value);

/* 0 for anything but a number from -1 to 2^31 - 1. */
static inline int32_t count_of(const json_t *value) {
    double number = number_of(value);
    return number >= -1 && number <= INT32_MAX ? (int32_t)number : 0;
}

static inline int32_t count_at(const json_t *object, const char *key) {
    return count_of(json_object_get(object, key));
}

static inline bool text_is(const json_t *object, const char *key, const char *words) {
    return is_listed(words, text_at(object, key));
}

/* Where a list may stand, one value alone is a list of itself. */
static inline size_t list_size(const json_t *list) {
    return json_is_array(list) ? json_array_size(list) : list != NULL;
}

static inline const json_t *list_item(const json_t *list, size_t index) {
    return json_is_array(list) ? json_array_get(list, index) : index ? NULL : list;
}

/* Writers spell "none" as null, "", [] or {}. NULL for those. */
json_t *value_at(const json_t *object, const char *key);

/* Each keeps the first reason that it is given. */
void refuse_value(refusal *why, const json_t *object, const char *key);
void refuse(refusal *why, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* `known` lists keys with a space between each two: KEY takes any value, KEY# a whole number, KEY?
 * a boolean, and KEY=A|B one of those values, in any case. The first entry for a key counts. */
void check_keys(const json_t *object, const char *known, refusal *unknown, refusal *unsupported);

/* For the settings as a whole. */
static inline void check_settings(const json_t *settings, const char *known, model_config *config) {
    check_keys(settings, known, &config->unknown, &config->unsupported);
}

/* For a scheme's `acts`. MX and NVFP4 imply their group, and below 1 there is none. */
static inline nib_encoding acts_of(nib_format format, int32_t group) {
    bool takes_group = format == NIB_FP8 || integer_bits(format);
    return (nib_encoding){format, takes_group && group > 0 ? group : 0};
}

void read_integer_bits(int32_t bits, scheme *to);

/* A pair [rows, columns] under `key`, if there is one. */
void read_block(const json_t *object, const char *key, scheme *to);

/* Adds a scheme that some layers may have. A refused one whose format is NONE could pass for no
 * layer that Nibble reads, so it matters only to those that it names. */
nib_status add_scheme(model_config *config, const scheme *added);

/* Likewise, and gives it to the layer or module of this name. */
nib_status add_named_scheme(model_config *config, const scheme *added, const char *name);

/* AutoRound adds its settings to each format that it exports, and GPTQModel to each of its own. */
#define AUTOROUND_KEYS                                                                             \
    "act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version batch_size "  \
    "block_name_to_quantize dataset enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning "  \
    "enable_quanted_input gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr "         \
    "model_free n_samples nsamples provider quant_block_list regex_config scale_dtype seqlen "     \
    "static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity "   \
    "supported_types to_quant_block_names train_bs use_quant_input "
#define GPTQMODEL_KEYS                                                                             \
    "method meta lm_head dynamic activation pack_impl pack_dtype=int32|torch.int32 "

/* ---- One reader for each method ---- */

nib_status read_compressed_tensors(const json_t *settings, model_config *config);
nib_status read_modelopt(const json_t *settings, model_config *config);
nib_status read_gptq(const json_t *settings, model_config *config);
nib_status read_awq(const json_t *settings, model_config *config);
nib_status read_autoround(const json_t *settings, model_config *config);
nib_status read_fp8(const json_t *settings, model_config *config);
nib_status read_fbgemm(const json_t *settings, model_config *config);
nib_status read_mxfp4(const json_t *settings, model_config *config);
nib_status read_quark(const json_t *settings, model_config *config);

#endif
