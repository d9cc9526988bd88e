/* Stores one layer in a compressed-tensors format, a few rows at a time. */
#include <float.h>
#include <math.h>

#include "quantize.h"

enum { CHUNK_ELEMENTS = 1 << 20 };
enum { CODES, SCALES, EXTRA }; /* positions in item->stored */

static const scheme schemes[] = {
    {NIB_MXFP4, "mxfp4-pack-quantized", "float", "group", 4, 32, "weight_packed", "U8", "U8",
     "torch.uint8"},
    {NIB_NVFP4, "nvfp4-pack-quantized", "float", "tensor_group", 4, 16, "weight_packed", "U8",
     "F8_E4M3", "torch.float8_e4m3fn"},
    {NIB_MXFP8, "mxfp8-quantized", "float", "group", 8, 32, "weight", "F8_E4M3", "U8",
     "torch.uint8"},
    {NIB_FP8, "float-quantized", "float", "channel", 8, 0, "weight", "F8_E4M3", NULL, NULL},
    {NIB_INT4, "pack-quantized", "int", "group", 4, 128, "weight_packed", "I32", NULL, NULL},
};

scheme scheme_for(nib_format format) {
    for (int i = 0; i < COUNT(schemes); i++)
        if (schemes[i].format == format)
            return schemes[i];
    die(EXIT_BAD_USAGE, "quantize cannot write %s", nib_format_name(format));
}

static stored_tensor stored_vector(const char *layer, const char *suffix, const char *dtype,
                                   int64_t count, int64_t width) {
    return (stored_tensor){text("%s.%s", layer, suffix), dtype, 1, {count}, count * width, 0};
}

void compress_describe(const scheme *how, const nib_layer_info *layer, item *entry) {
    int64_t n = layer->n, row_bytes = layer->k * how->bits / 8;
    int64_t groups = how->block ? layer->k / how->block : 1;
    nib_format scale_type = how->format == NIB_INT4 ? layer->encoding.format : NIB_F32;
    stored_tensor *stored = entry->stored;
    stored[CODES] = (stored_tensor){.name = text("%s.%s", layer->name, how->codes_suffix),
                                    .dtype = how->codes_dtype,
                                    .rank = 2,
                                    .shape = {n, row_bytes / (how->format == NIB_INT4 ? 4 : 1)},
                                    .bytes = n * row_bytes};
    stored[SCALES] =
        (stored_tensor){.name = text("%s.weight_scale", layer->name),
                        .dtype = how->scales_dtype ? how->scales_dtype : float_dtype(scale_type),
                        .rank = 2,
                        .shape = {n, groups},
                        .bytes = n * groups * (how->scales_dtype ? 1 : float_bytes(scale_type))};
    entry->count = 2;
    if (how->format == NIB_NVFP4)
        stored[entry->count++] = stored_vector(layer->name, "weight_global_scale", "F32", 1, 4);
    if (how->format == NIB_INT4)
        stored[entry->count++] = stored_vector(layer->name, "weight_shape", "I64", 2, 8);
}

static int64_t chunk_rows(const nib_matrix *weights) {
    return ceil_div(CHUNK_ELEMENTS, weights->cols);
}

static nib_matrix chunk_at(const nib_matrix *weights, int64_t first) {
    nib_matrix chunk = *weights;
    int64_t left = weights->rows - first;
    chunk.rows = left < chunk_rows(weights) ? left : chunk_rows(weights);
    chunk.data = (char *)weights->data + first * weights->data_stride;
    return chunk;
}

float compress_scan(const nib_model *model, const item *entry) {
    nib_layer *layer;
    check(nib_layer_load(model, entry->layer, 0, &layer));
    const nib_matrix *weights = layer->weights;
    float *values = allocate((size_t)(chunk_rows(weights) * weights->cols), sizeof *values);
    float largest = 0;
    for (int64_t first = 0; first < weights->rows; first += chunk_rows(weights)) {
        nib_matrix chunk = chunk_at(weights, first);
        check(nib_dequantize(&chunk, values));
        for (int64_t i = 0; i < chunk.rows * chunk.cols; i++) {
            float magnitude = fabsf(values[i]);
            largest = magnitude > largest ? magnitude : largest;
            if (isfinite(magnitude))
                continue;
            nib_tensor tensor = tensor_at(model, entry->tensor);
            die(EXIT_BAD_INPUT,
                "%s: tensor %s: weight [%" PRId64 ", %" PRId64 "] is %s, which cannot be quantised",
                tensor.file, tensor.name, first + i / chunk.cols, i % chunk.cols,
                isnan(magnitude) ? "NaN" : "infinite");
        }
        check(nib_tensor_evict(model, entry->tensor));
    }
    free(values);
    nib_layer_free(layer);
    return largest;
}

/* The file holds the reciprocal, so the scale in use is derived from it, as a reader's will be. */
static float global_scale(float largest) {
    float global = 6 * 448 / largest;
    return global < 1 / FLT_MIN ? global : 1;
}

/* Loaders cast FP8's row scales to the model's type. One that is rounded up to BF16's precision
 * survives that, and clips nothing. */
static float row_scale(float largest) {
    int exponent;
    float fraction = frexpf(fmaxf(largest / 448, FLT_MIN), &exponent);
    return largest > 0 ? ldexpf(ceilf(fraction * 256), exponent - 8) : 1;
}

static void quantize_fp8(const nib_matrix *chunk, const nib_matrix *to) {
    float *values = allocate((size_t)(chunk->rows * chunk->cols), sizeof *values);
    check(nib_dequantize(chunk, values));
    for (int64_t n = 0; n < chunk->rows; n++) {
        float *row = values + n * chunk->cols, largest = 0;
        for (int64_t k = 0; k < chunk->cols; k++)
            largest = fabsf(row[k]) > largest ? fabsf(row[k]) : largest;
        float scale = to->row_scales[n] = row_scale(largest);
        for (int64_t k = 0; k < chunk->cols; k++)
            row[k] /= scale;
    }
    nib_matrix scaled = float_matrix(NIB_F32, chunk->rows, chunk->cols, values), codes = *to;
    codes.row_scales = NULL;
    codes.tensor_scales = &(const float){1};
    quantize_on_host(&scaled, &codes, NIB_ROUND_CEIL);
    free(values);
}

void compress_write(const scheme *how, nib_rounding rounding, const nib_model *model,
                    const item *entry, int file) {
    nib_layer *layer;
    check(nib_layer_load(model, entry->layer, 0, &layer));
    const nib_matrix *weights = layer->weights;
    const stored_tensor *stored = entry->stored;
    nib_matrix to = {
        .encoding.format = how->format, .rows = chunk_rows(weights), .cols = weights->cols};
    float global = global_scale(entry->largest), tensor_scale = 1 / global;
    if (how->format == NIB_NVFP4) {
        to.tensor_scales = &tensor_scale;
        output_write(file, stored[EXTRA].offset, &global, sizeof global);
    } else if (how->format == NIB_INT4) {
        to.encoding.group = how->block;
        to.encoding.scale_type = weights->encoding.format;
        const int64_t shape[] = {weights->rows, weights->cols};
        output_write(file, stored[EXTRA].offset, shape, sizeof shape);
    }
    arena host = {.target = NIB_CPU};
    allocate_matrix(&host, &to);
    if (!to.scales)
        to.row_scales = arena_alloc(&host, (size_t)to.rows * sizeof(float));

    const void *arrays[] = {[CODES] = to.data, [SCALES] = to.scales ? to.scales : to.row_scales};
    for (int64_t first = 0; first < weights->rows; first += chunk_rows(weights)) {
        nib_matrix chunk = chunk_at(weights, first);
        to.rows = chunk.rows;
        if (how->format == NIB_FP8)
            quantize_fp8(&chunk, &to);
        else
            quantize_on_host(&chunk, &to, rounding);
        for (int part = CODES; part <= SCALES; part++) {
            int64_t row_bytes = stored[part].bytes / weights->rows;
            output_write(file, stored[part].offset + first * row_bytes, arrays[part],
                         (size_t)(chunk.rows * row_bytes));
        }
        check(nib_tensor_evict(model, entry->tensor));
    }
    arena_free(&host);
    nib_layer_free(layer);
}
