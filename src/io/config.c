/* Finds a model's quantisation settings and their method, and checks their keys. */
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <strings.h>

#include "config.h"

json_t *value_at(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    bool is_set = json_is_number(value) || json_is_boolean(value) || json_string_length(value) ||
                  json_array_size(value) || json_object_size(value);
    return is_set ? value : NULL;
}

double number_of(const json_t *value) {
    if (!json_string_length(value))
        return json_is_number(value) ? json_number_value(value) : NAN;
    char *end;
    double number = (double)strtol(json_string_value(value), &end, 10);
    return *end ? NAN : number;
}

void refuse(refusal *why, const char *format, ...) {
    if (why->text[0])
        return;
    va_list values;
    va_start(values, format);
    vsnprintf(why->text, sizeof why->text, format, values);
    va_end(values);
}

static phrase spell(const json_t *value) {
    if (json_is_number(value))
        return phrase_of("%g", json_number_value(value));
    const char *text = json_is_string(value)    ? json_string_value(value)
                       : json_is_boolean(value) ? (json_is_true(value) ? "true" : "false")
                       : json_is_array(value)   ? "[...]"
                                                : "{...}";
    return phrase_of("%.*s", quoted_length(text), text);
}

void refuse_value(refusal *why, const json_t *object, const char *key) {
    refuse(why, "the config's %.*s \"%s\" is not supported", quoted_length(key), key,
           spell(json_object_get(object, key)).text);
}

/* `rule` is what follows the key in its entry. */
static bool obeys(const json_t *value, const char *rule) {
    if (*rule == '#')
        return number_of(value) == count_of(value);
    if (*rule == '?')
        return json_is_boolean(value);
    if (*rule != '=')
        return true;
    phrase given = spell(value);
    for (size_t length; *rule == '=' || *rule == '|'; rule += length) {
        length = strcspn(++rule, "| ");
        if (length == strlen(given.text) && !strncasecmp(rule, given.text, length))
            return true;
    }
    return false;
}

/* NULL if the key is not listed. */
static const char *rule_of(const char *known, const char *key) {
    for (; *known; known += strcspn(known, " "), known += *known == ' ') {
        size_t length = strcspn(known, "#?= ");
        if (length == strlen(key) && !memcmp(known, key, length))
            return known + length;
    }
    return NULL;
}

void check_keys(const json_t *object, const char *known, refusal *unknown, refusal *unsupported) {
    if (object && !json_is_object(object))
        refuse(unknown, "the config has \"%s\" where it needs an object of settings",
               spell(object).text);
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        if (!value_at(object, key))
            continue;
        const char *rule = rule_of(known, key);
        if (!rule)
            refuse(unknown, "the config's %.*s is not understood, and may change the result",
                   quoted_length(key), key);
        else if (!obeys(value, rule))
            refuse_value(unsupported, object, key);
    }
}

void read_integer_bits(int32_t bits, scheme *to) {
    to->encoding.format = integer_format(bits);
    if (bits != 0 && to->encoding.format == NIB_FORMAT_NONE)
        refuse(&to->unsupported, "%d-bit integers are not supported", bits);
}

void read_block(const json_t *object, const char *key, scheme *to) {
    const json_t *block = value_at(object, key);
    int32_t rows = count_of(json_array_get(block, 0)), cols = count_of(json_array_get(block, 1));
    /* Early versions of compressed-tensors wrote "128x128". */
    if (json_is_string(block)) {
        char *end;
        rows = (int32_t)min_i64(strtol(json_string_value(block), &end, 10), INT32_MAX);
        cols = *end == 'x' ? (int32_t)min_i64(strtol(end + 1, NULL, 10), INT32_MAX) : 0;
    }
    if (rows && cols && json_array_size(block) <= 2) {
        to->encoding.group_rows = rows;
        to->encoding.group = cols;
    } else if (block) {
        refuse_value(&to->unsupported, object, key);
    }
}

static bool same_scheme(const scheme *a, const scheme *b) {
    return !memcmp(&a->encoding, &b->encoding, sizeof a->encoding) &&
           !memcmp(&a->acts, &b->acts, sizeof a->acts) && a->input_format == b->input_format &&
           a->one_to_a_byte == b->one_to_a_byte &&
           !strcmp(a->unsupported.text, b->unsupported.text);
}

nib_status add_named_scheme(model_config *config, const scheme *added, const char *name) {
    int index = 0;
    while (index < config->scheme_count && !same_scheme(&config->schemes[index], added))
        index++;
    if (index == MAX_SCHEMES) {
        refuse(&config->unsupported, "the config has more than %d schemes", MAX_SCHEMES);
        return NIB_OK;
    }
    if (index == config->scheme_count)
        config->schemes[config->scheme_count++] = *added;
    if (!name)
        return NIB_OK;
    config->named = config->named ? config->named : json_object();
    return json_object_set_new_nocheck(config->named, name, json_integer(index)) ? OUT_OF_MEMORY()
                                                                                 : NIB_OK;
}

nib_status add_scheme(model_config *config, const scheme *added) {
    return add_named_scheme(config, added, NULL);
}

/* A method with no reader is known to store its quantised layers in tensors of their own kind, and
 * to leave the others as they were. */
static const struct method {
    const char *names;
    const char *telling_keys; /* which identify settings that name no method */
    const char *own_file;
    quant_method id;
    nib_status (*read)(const json_t *settings, model_config *config);
} methods[] = {
    {"modelopt", "quant_algo quantization", "hf_quant_config.json", METHOD_MODELOPT, read_modelopt},
    {"compressed-tensors compressed_tensors", "config_groups", NULL, METHOD_COMPRESSED_TENSORS,
     read_compressed_tensors},
    {"gptq", "checkpoint_format desc_act damp_percent", "quantize_config.json", METHOD_GPTQ,
     read_gptq},
    {"awq", "w_bit zero_point", "quant_config.json", METHOD_AWQ, read_awq},
    {"auto-round intel/auto-round", "", "quantization_config.json", METHOD_UNSTATED,
     read_autoround},
    {"fp8 mxfp8", "weight_block_size", NULL, METHOD_FP8, read_fp8},
    {"fbgemm_fp8", "", NULL, METHOD_FP8, read_fbgemm},
    {"mxfp4", "", NULL, METHOD_MXFP4, read_mxfp4},
    {"quark", "", NULL, METHOD_QUARK, read_quark},
    {"bitsandbytes", "load_in_4bit load_in_8bit"},
    {"torchao", ""},
    {"mlx", ""},
};

/* NULL if the settings name an unknown method, or tell none. */
static const struct method *method_of(const json_t *settings) {
    phrase name = spell(json_object_get(settings, "quant_method"));
    for (char *letter = name.text; *letter; letter++)
        *letter = (char)(*letter >= 'A' && *letter <= 'Z' ? *letter - 'A' + 'a' : *letter);
    bool is_named = value_at(settings, "quant_method") != NULL;
    for (const struct method *method = methods; method < methods + NIB_COUNT(methods); method++) {
        const char *key;
        json_t *value;
        if (is_listed(method->names, name.text))
            return method;
        json_object_foreach(is_named ? NULL : (json_t *)settings, key, value) {
            if (is_listed(method->telling_keys, key))
                return method;
        }
    }
    return NULL;
}

static nib_status read_settings(const json_t *settings, const struct method *method,
                                model_config *config) {
    if (method && method->read) {
        config->method = method->id;
        return method->read(settings, config);
    }
    if (method)
        config->foreign = method->names;
    else if (value_at(settings, "quant_method"))
        refuse_value(&config->unknown, settings, "quant_method");
    else
        check_settings(settings, "bits group_size", config);
    return NIB_OK;
}

static const json_t *settings_in(const json_t *root) {
    static const char *const sections[] = {"text_config", "llm_config", "language_config",
                                           "thinker_config"};
    const json_t *settings = value_at(root, "quantization_config");
    for (int i = 0; !settings && i < NIB_COUNT(sections); i++)
        settings = value_at(json_object_get(root, sections[i]), "quantization_config");
    return settings ? settings : value_at(root, "compression_config");
}

/* `object` is NULL if there is no such file. */
static nib_status read_optional(const char *folder, const char *name, json_t **object,
                                char **text) {
    char path[PATH_MAX];
    *object = NULL;
    NIB_TRY(path_join(path, folder, name));
    return path_exists(path) ? file_read_json(path, &CONFIG_LIMITS, object, text) : NIB_OK;
}

/* A tool's own file may say more than config.json does, so it is read too, unless another method's
 * checkpoint has merely inherited it. */
static nib_status read_own_file(const char *folder, const struct method *implied,
                                const struct method **chosen, model_config *config) {
    json_t *settings;
    NIB_TRY(read_optional(folder, implied->own_file, &settings, NULL));
    if (!settings)
        return NIB_OK;
    const struct method *method = method_of(settings);
    if (!method && !value_at(settings, "quant_method"))
        method = implied;
    nib_status status = NIB_OK;
    if (!*chosen || method == *chosen)
        status = read_settings(settings, *chosen = method, config);
    json_decref(settings);
    return status;
}

nib_status config_read(const char *folder, model_config *config) {
    json_t *root;
    NIB_TRY(read_optional(folder, "config.json", &root, &config->text));
    config->conv1d = text_is(root, "model_type", "gpt2");
    const json_t *settings = settings_in(root);
    const struct method *chosen = method_of(settings);
    nib_status status = NIB_OK;
    if (!chosen && !value_at(settings, "quant_method") &&
        value_at(json_object_get(root, "quantization"), "group_size"))
        config->foreign = "mlx";
    else
        status = read_settings(settings, chosen, config);
    json_decref(root);
    NIB_TRY(status);

    for (int i = 0; i < NIB_COUNT(methods) && !config->unknown.text[0] && !config->foreign; i++)
        if (methods[i].own_file && (!chosen || chosen == &methods[i]))
            NIB_TRY(read_own_file(folder, &methods[i], &chosen, config));
    return NIB_OK;
}
