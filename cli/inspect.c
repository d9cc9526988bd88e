/* nibble inspect, and access to a model for every command. */
#include "cli.h"

nib_model *open_model(const char *path) {
    nib_model *model;
    check(nib_model_open(path, &model));
    return model;
}

nib_tensor tensor_at(const nib_model *model, int64_t index) {
    nib_tensor tensor = {.size = sizeof tensor};
    check(nib_tensor_get(model, index, &tensor));
    return tensor;
}

nib_layer_info layer_at(const nib_model *model, int64_t index) {
    nib_layer_info info = {.size = sizeof info};
    check(nib_layer_get(model, index, &info));
    return info;
}

static json_t *layer_json(const nib_layer_info *layer) {
    const nib_encoding *encoding = &layer->encoding;
    shown_text reason = printable(layer->unsupported ? layer->unsupported : "");
    return json_pack(
        "{s:s, s:s, s:s?, s:I, s:I, s:i, s:i, s:i, s:b, s:b, s:b, s:I, s:s*}", "name", layer->name,
        "convention", layer->convention, "format",
        encoding->format ? nib_format_name(encoding->format) : NULL, "n", (json_int_t)layer->n, "k",
        (json_int_t)layer->k, "experts", layer->experts, "group", encoding->group, "group_rows",
        encoding->group_rows, "zero_points", encoding->flags & NIB_HAS_ZERO_POINTS, "column_order",
        encoding->flags & NIB_HAS_COLUMN_ORDER, "bias", layer->has_bias, "bytes",
        (json_int_t)layer->bytes, "unsupported", layer->unsupported ? reason.text : NULL);
}

static void print_layer(const nib_layer_info *layer, int width) {
    char *shape = layer->experts > 1
                      ? text("%d x %" PRId64 " x %" PRId64, layer->experts, layer->n, layer->k)
                      : text("%" PRId64 " x %" PRId64, layer->n, layer->k);
    print_line("%-*s  %-20s  %-18s  %18s  %9s%s%s%s", width, printable(layer->name).text,
               encoding_label(&layer->encoding).text, layer->convention, shape,
               bytes_label(layer->bytes).text, layer->has_bias ? "  bias" : "",
               layer->unsupported ? "  cannot be loaded: " : "",
               layer->unsupported ? layer->unsupported : "");
    free(shape);
}

static void print_layers(const nib_model *model) {
    int width = (int)strlen("layer");
    for (int64_t i = 0; i < nib_layer_count(model); i++) {
        int length = (int)strlen(printable(layer_at(model, i).name).text);
        width = length > width ? length : width;
    }
    printf("%-*s  %-20s  %-18s  %18s  %9s\n", width, "layer", "format", "convention", "N x K",
           "size");
    for (int64_t i = 0; i < nib_layer_count(model); i++) {
        nib_layer_info layer = layer_at(model, i);
        print_layer(&layer, width);
    }
}

typedef struct totals {
    int64_t bytes, weight_bytes, runnable_bytes;
    json_t *others; /* the names of weights that belong to no layer */
} totals;

/* Weights are the layers, and any other tensor but for norms, biases and calibration. That counts
 * the tensors of a method that Nibble does not even recognise as layers. */
static totals totals_of(const nib_model *model) {
    totals sum = {.others = json_array()};
    for (int64_t i = 0; i < nib_tensor_count(model); i++) {
        nib_tensor tensor = tensor_at(model, i);
        sum.bytes += (int64_t)tensor.bytes;
        if (!tensor.layer && (tensor.is_calibration || (tensor.rank <= 1 && tensor.format)))
            continue;
        sum.weight_bytes += (int64_t)tensor.bytes;
        if (!tensor.layer && json_array_append_new(sum.others, json_string(tensor.name)) != 0)
            die(EXIT_BAD_INPUT, "out of memory");
    }
    for (int64_t i = 0; i < nib_layer_count(model); i++) {
        nib_layer_info layer = layer_at(model, i);
        sum.runnable_bytes += layer.unsupported ? 0 : layer.bytes;
    }
    return sum;
}

static void print_others(const json_t *names) {
    enum { SHOWN = 8 };
    size_t count = json_array_size(names);
    if (count)
        printf("\nweights that belong to no layer, and do not run:\n");
    for (size_t i = 0; i < count && i < SHOWN; i++)
        print_line("  %s", json_string_value(json_array_get(names, i)));
    if (count > SHOWN)
        printf("  and %zu more, which --json lists\n", count - SHOWN);
}

void inspect_command(const arguments *args) {
    nib_model *model = open_model(args->operands[0]);
    int64_t layers = nib_layer_count(model), tensors = nib_tensor_count(model);
    totals sum = totals_of(model);
    if (args->values[OPT_JSON]) {
        json_t *list = json_array();
        for (int64_t i = 0; i < layers; i++) {
            nib_layer_info layer = layer_at(model, i);
            if (json_array_append_new(list, layer_json(&layer)) != 0)
                die(EXIT_BAD_INPUT, "out of memory");
        }
        print_json(json_pack("{s:o, s:I, s:I, s:I, s:I, s:O}", "layers", list, "tensors",
                             (json_int_t)tensors, "bytes", (json_int_t)sum.bytes, "weight_bytes",
                             (json_int_t)sum.weight_bytes, "runnable_bytes",
                             (json_int_t)sum.runnable_bytes, "other_weights", sum.others));
    } else {
        print_layers(model);
        print_others(sum.others);
        printf("\nlayers: %" PRId64 ", tensors: %" PRId64 ", size: %s\n", layers, tensors,
               bytes_label(sum.bytes).text);
        /* Rounded down, so that only all of them make 100%. */
        int64_t tenths = sum.weight_bytes ? 1000 * sum.runnable_bytes / sum.weight_bytes : 0;
        printf("weight bytes that run: %.1f%% (%s of %s)\n", (double)tenths / 10,
               bytes_label(sum.runnable_bytes).text, bytes_label(sum.weight_bytes).text);
    }
    json_decref(sum.others);
    nib_model_close(model);
}
