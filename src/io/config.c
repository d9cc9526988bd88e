/* What a model's config files say about its quantisation. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "layer.h"

/* "" if there is none. */
static const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* 0 for anything that is not a number in range. */
static int64_t count_of(const json_t *value) {
    double number = json_number_value(value);
    return number >= -1 && number <= INT32_MAX ? (int64_t)number : 0;
}

static int64_t count_at(const json_t *object, const char *key) {
    return count_of(json_object_get(object, key));
}

static void refuse(model_config *config, const char *key, const char *value) {
    snprintf(config->unsupported, sizeof config->unsupported,
             "the config's %s \"%.60s\" is not supported", key, value);
}

static void read_integer_bits(int64_t bits, model_config *config) {
    config->scheme.encoding.format = integer_format(bits);
    if (bits != 0 && config->scheme.encoding.format == NIB_FORMAT_NONE)
        snprintf(config->unsupported, sizeof config->unsupported,
                 "%" PRId64 "-bit integers are not supported", bits);
}

static void read_block(const json_t *block, model_config *config) {
    if (json_array_size(block) != 2)
        return;
    config->scheme.encoding.group_rows = count_of(json_array_get(block, 0));
    config->scheme.encoding.group = count_of(json_array_get(block, 1));
}

typedef struct named_format {
    const char *name;
    nib_format format; /* NONE where it may differ between layers */
} named_format;

static void read_format(const json_t *settings, const char *key, const named_format *known,
                        model_config *config) {
    const char *name = text_at(settings, key);
    while (known->name && strcasecmp(known->name, name) != 0)
        known++;
    config->scheme.encoding.format = known->format;
    if (!known->name && name[0])
        refuse(config, key, name);
}

static void read_compressed_tensors(const json_t *settings, model_config *config) {
    static const named_format formats[] = {
        {"nvfp4-pack-quantized", NIB_NVFP4},
        {"mxfp4-pack-quantized", NIB_MXFP4},
        {"mxfp8-quantized", NIB_MXFP8},
        {"float-quantized", NIB_FP8},
        {"int-quantized", NIB_INT8},
        {.name = "pack-quantized"},
        {.name = "naive-quantized"},
        {.name = "mixed-precision"},
        {.name = "dense"},
        {0},
    };
    read_format(settings, "format", formats, config);
    const char *status = text_at(settings, "quantization_status");
    config->uncompressed = !strcmp(text_at(settings, "format"), "dense") ||
                           (status[0] && strcmp(status, "compressed") != 0);

    /* Several schemes choose their layers by class and pattern; the tensors then tell which. */
    json_t *schemes = json_object_get(settings, "config_groups");
    if (json_object_size(schemes) != 1) {
        config->scheme.encoding.format = NIB_FORMAT_NONE;
        return;
    }
    const json_t *weights =
        json_object_get(json_object_iter_value(json_object_iter(schemes)), "weights");
    config->scheme.encoding.group = count_at(weights, "group_size");
    if (json_is_false(json_object_get(weights, "symmetric")))
        config->scheme.encoding.flags |= NIB_HAS_ZERO_POINTS;
    if (!strcmp(text_at(weights, "actorder"), "group"))
        config->scheme.encoding.flags |= NIB_HAS_COLUMN_ORDER;
    read_block(json_object_get(weights, "block_structure"), config);
    if (!strcmp(text_at(settings, "format"), "pack-quantized"))
        read_integer_bits(count_at(weights, "num_bits"), config);
}

static void read_modelopt(const json_t *settings, model_config *config) {
    static const named_format algorithms[] = {
        {"NVFP4", NIB_NVFP4},
        {"NVFP4_AWQ", NIB_NVFP4},
        {"W4A16_NVFP4", NIB_NVFP4},
        {"FP8", NIB_FP8},
        {"FP8_PER_CHANNEL_PER_TOKEN", NIB_FP8},
        {.name = "MIXED_PRECISION"},
        {0},
    };
    const json_t *nested = json_object_get(settings, "quantization");
    read_format(nested ? nested : settings, "quant_algo", algorithms, config);
}

static void read_gptq(const json_t *settings, model_config *config) {
    const char *key =
        json_object_get(settings, "checkpoint_format") ? "checkpoint_format" : "format";
    read_format(settings, key, (const named_format[]){{.name = "gptq"}, {.name = "gptq_v2"}, {0}},
                config);
    config->gptq_v2 = !strcasecmp(text_at(settings, key), "gptq_v2");
    if (json_object_size(json_object_get(settings, "dynamic")) > 0) /* settings per layer */
        return;
    read_integer_bits(count_at(settings, "bits"), config);
    config->scheme.encoding.group = count_at(settings, "group_size");
    config->symmetric = json_is_true(json_object_get(settings, "sym"));
    if (json_is_true(json_object_get(settings, "desc_act")) &&
        !json_is_true(json_object_get(settings, "static_groups")))
        config->scheme.encoding.flags |= NIB_HAS_COLUMN_ORDER;
}

static void read_awq(const json_t *settings, model_config *config) {
    const char *key = text_at(settings, "version")[0] ? "version" : "format";
    read_format(settings, key, (const named_format[]){{.name = "gemm"}, {0}}, config);
    bool old_keys = json_object_get(settings, "w_bit") != NULL;
    read_integer_bits(count_at(settings, old_keys ? "w_bit" : "bits"), config);
    config->scheme.encoding.group = count_at(settings, old_keys ? "q_group_size" : "group_size");
}

static void read_fp8(const json_t *settings, model_config *config) {
    read_block(json_object_get(settings, "weight_block_size"), config);
}

static const struct {
    const char *name;
    quant_method method;
    void (*read)(const json_t *settings, model_config *config);
} methods[] = {
    {"compressed-tensors", METHOD_COMPRESSED_TENSORS, read_compressed_tensors},
    {"compressed_tensors", METHOD_COMPRESSED_TENSORS, read_compressed_tensors},
    {"modelopt", METHOD_MODELOPT, read_modelopt},
    {"gptq", METHOD_GPTQ, read_gptq},
    {"awq", METHOD_AWQ, read_awq},
    {"fp8", METHOD_FP8, read_fp8},
    {"mxfp4", METHOD_MXFP4, NULL},
};

/* `implied` is the method if the settings neither name one nor have its keys. */
static void read_settings(const json_t *settings, const char *implied, model_config *config) {
    const char *name = text_at(settings, "quant_method");
    if (!name[0])
        name = json_object_get(settings, "quant_algo")          ? "modelopt"
               : json_object_get(settings, "checkpoint_format") ? "gptq"
                                                                : implied;
    for (int i = 0; i < NIB_COUNT(methods); i++) {
        if (strcasecmp(name, methods[i].name) != 0)
            continue;
        config->method = methods[i].method;
        if (methods[i].read)
            methods[i].read(settings, config);
        return;
    }
    if (name[0])
        refuse(config, "quant_method", name);
}

/* `object` is NULL if there is no such file. */
static nib_status read_optional(const char *folder, const char *name, json_t **object,
                                char **text) {
    char path[PATH_MAX];
    *object = NULL;
    NIB_TRY(path_join(path, folder, name));
    return path_exists(path) ? file_read_json(path, object, text) : NIB_OK;
}

nib_status config_read(const char *folder, model_config *config) {
    static const struct {
        const char *name, *method;
    } own_files[] = {
        {"hf_quant_config.json", "modelopt"},
        {"quantize_config.json", "gptq"},
        {"quant_config.json", "awq"},
    };
    json_t *root;
    NIB_TRY(read_optional(folder, "config.json", &root, &config->text));
    config->conv1d = !strcmp(text_at(root, "model_type"), "gpt2");
    const json_t *settings = json_object_get(root, "quantization_config");
    if (!json_is_object(settings))
        settings = json_object_get(json_object_get(root, "text_config"), "quantization_config");
    if (!json_is_object(settings))
        settings = json_object_get(root, "compression_config");
    read_settings(settings, "", config);
    json_decref(root);

    for (int i = 0; i < NIB_COUNT(own_files); i++) {
        if (config->method != METHOD_UNSTATED || config->unsupported[0])
            break;
        NIB_TRY(read_optional(folder, own_files[i].name, &root, NULL));
        if (root)
            read_settings(root, own_files[i].method, config);
        json_decref(root);
    }
    return NIB_OK;
}
