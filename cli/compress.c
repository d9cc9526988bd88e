/* Quantises one layer and writes its tensors, a few rows at a time. */
#include <float.h>
#include <math.h>

#include "quantize.h"

enum { CHUNK_ELEMENTS = 1 << 20 };

/* Integer scales are of the model's own type, to which loaders cast them. */
static nib_encoding encoding_for(nib_encoding wanted, nib_format source) {
    wanted.scale_type = wanted.group ? source : NIB_FORMAT_NONE;
    return wanted;
}

static nib_model *tensors_of(const nib_matrix *matrix) {
    nib_model *tensors;
    check(nib_matrix_store(matrix, NIB_STORE_COMPRESSED_TENSORS, &tensors));
    return tensors;
}

void compress_describe(nib_encoding wanted, const nib_layer_info *layer, item *entry) {
    nib_model *tensors =
        tensors_of(&(nib_matrix){sizeof(nib_matrix), encoding_for(wanted, layer->encoding.format),
                                 .rows = layer->n, .cols = layer->k});
    entry->count = (int)nib_tensor_count(tensors);
    for (int i = 0; i < entry->count; i++) {
        nib_tensor tensor = tensor_at(tensors, i);
        entry->stored[i] = stored_like(text("%s.%s", layer->name, tensor.name), &tensor);
    }
    nib_model_close(tensors);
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
    quantize_on_host(&scaled, &codes);
    free(values);
}

/* Two-dimensional tensors have a row for each row of weights. The rest describe the whole layer, so
 * they are taken from a matrix of its shape that has no data. */
static void write_tensors(const nib_matrix *matrix, int64_t first_row, const item *entry,
                          int file) {
    nib_model *tensors = tensors_of(matrix);
    for (int i = 0; i < entry->count; i++) {
        const stored_tensor *stored = &entry->stored[i];
        nib_tensor tensor = tensor_at(tensors, i);
        int64_t offset = stored->offset + first_row * (stored->bytes / stored->shape[0]);
        if ((tensor.rank == 2) == (matrix->data != NULL))
            output_write(file, offset, tensor.data, tensor.bytes);
    }
    nib_model_close(tensors);
}

void compress_write(nib_quantizer_desc how, const nib_model *model, const item *entry, int file) {
    nib_encoding wanted = how.to;
    nib_layer *layer;
    check(nib_layer_load(model, entry->layer, 0, &layer));
    const nib_matrix *weights = layer->weights;
    float tensor_scale = nib_recipe_tensor_scale(entry->largest);
    nib_matrix to = {sizeof to, encoding_for(wanted, weights->encoding.format),
                     .rows = weights->rows, .cols = weights->cols,
                     .tensor_scales = wanted.format == NIB_NVFP4 ? &tensor_scale : NULL};
    write_tensors(&to, 0, entry, file);

    arena host = {.target = NIB_CPU};
    to.rows = chunk_rows(weights);
    allocate_matrix(&host, &to);
    if (!to.scales)
        to.row_scales = arena_alloc(&host, (size_t)to.rows * sizeof(float));
    for (int64_t first = 0; first < weights->rows; first += chunk_rows(weights)) {
        nib_matrix chunk = chunk_at(weights, first);
        to.rows = chunk.rows;
        if (wanted.format == NIB_FP8)
            quantize_fp8(&chunk, &to);
        else
            quantize_by(how, &chunk, &to);
        write_tensors(&to, first, entry, file);
        check(nib_tensor_evict(model, entry->tensor));
    }
    arena_free(&host);
    nib_layer_free(layer);
}
