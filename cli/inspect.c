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
    return json_pack("{s:s, s:s, s:s?, s:I, s:I, s:i, s:i, s:i, s:b, s:b, s:b, s:I, s:s*}", "name",
                     layer->name, "convention", layer->convention, "format",
                     encoding->format ? nib_format_name(encoding->format) : NULL, "n",
                     (json_int_t)layer->n, "k", (json_int_t)layer->k, "experts", layer->experts,
                     "group", encoding->group, "group_rows", encoding->group_rows, "zero_points",
                     encoding->flags & NIB_HAS_ZERO_POINTS, "column_order",
                     encoding->flags & NIB_HAS_COLUMN_ORDER, "bias", layer->has_bias, "bytes",
                     (json_int_t)layer->bytes, "unsupported", layer->unsupported);
}

static void print_layer(const nib_layer_info *layer, int width) {
    char *shape = layer->experts > 1
                      ? text("%d x %" PRId64 " x %" PRId64, layer->experts, layer->n, layer->k)
                      : text("%" PRId64 " x %" PRId64, layer->n, layer->k);
    printf("%-*s  %-20s  %-18s  %18s  %9s%s%s%s\n", width, layer->name,
           encoding_label(&layer->encoding).text, layer->convention, shape,
           bytes_label(layer->bytes).text, layer->has_bias ? "  bias" : "",
           layer->unsupported ? "  cannot be loaded: " : "",
           layer->unsupported ? layer->unsupported : "");
    free(shape);
}

static void print_layers(const nib_model *model) {
    int width = (int)strlen("layer");
    for (int64_t i = 0; i < nib_layer_count(model); i++) {
        int length = (int)strlen(layer_at(model, i).name);
        width = length > width ? length : width;
    }
    printf("%-*s  %-20s  %-18s  %18s  %9s\n", width, "layer", "format", "convention", "N x K",
           "size");
    for (int64_t i = 0; i < nib_layer_count(model); i++) {
        nib_layer_info layer = layer_at(model, i);
        print_layer(&layer, width);
    }
}

void inspect_command(const arguments *args) {
    nib_model *model = open_model(args->operands[0]);
    int64_t layers = nib_layer_count(model), tensors = nib_tensor_count(model), bytes = 0;
    for (int64_t i = 0; i < tensors; i++)
        bytes += (int64_t)tensor_at(model, i).bytes;

    if (args->values[OPT_JSON]) {
        json_t *list = json_array();
        for (int64_t i = 0; i < layers; i++) {
            nib_layer_info layer = layer_at(model, i);
            json_array_append_new(list, layer_json(&layer));
        }
        print_json(json_pack("{s:o, s:I, s:I}", "layers", list, "tensors", (json_int_t)tensors,
                             "bytes", (json_int_t)bytes));
    } else {
        print_layers(model);
        printf("\nlayers: %" PRId64 ", tensors: %" PRId64 ", size: %s\n", layers, tensors,
               bytes_label(bytes).text);
    }
    nib_model_close(model);
}
