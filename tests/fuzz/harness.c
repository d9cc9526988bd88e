#include "harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nibble_io.h"

/* The reader is compiled to call these in place of mmap and munmap. A file then lies on the heap,
 * where AddressSanitizer sees a read past its last byte. */
void *map_on_heap(void *hint, size_t bytes, int protection, int flags, int file, off_t offset) {
    (void)hint, (void)protection, (void)flags;
    void *data = malloc(bytes);
    EXPECT(data && pread(file, data, bytes, offset) == (ssize_t)bytes);
    return data;
}

int unmap_from_heap(void *data, size_t bytes) {
    (void)bytes;
    free(data);
    return 0;
}

static void touch(const void *array, size_t bytes) {
    const volatile uint8_t *at = array;
    if (bytes)
        (void)(at[0] + at[bytes - 1]);
}

/* What is stored must read back to the same values, with no config. */
static void store_and_read(const nib_matrix *matrix, const float *values) {
    enum { MOST = 8 };
    nib_model *stored, *again;
    if (nib_matrix_store(matrix, NIB_STORE_EXACT, &stored) != NIB_OK) {
        EXPECT(matrix->slices > 1);
        return;
    }
    nib_tensor tensors[MOST];
    char names[MOST][32];
    int64_t count = nib_tensor_count(stored);
    for (int64_t i = 0; i < count; i++) {
        tensors[i].size = sizeof(nib_tensor);
        EXPECT(i < MOST && nib_tensor_get(stored, i, &tensors[i]) == NIB_OK);
        snprintf(names[i], sizeof names[i], "a.%s", tensors[i].name);
        tensors[i].name = names[i];
    }
    EXPECT(nib_model_create("memory", tensors, count, NULL, &again) == NIB_OK);
    nib_layer *layer;
    if (nib_layer_load(again, 0, 0, &layer) == NIB_OK) {
        EXPECT(layer->weights->rows == matrix->rows && layer->weights->cols == matrix->cols);
        float *read = malloc(matrix->rows * matrix->cols * sizeof *read);
        EXPECT(nib_dequantize(layer->weights, read) == NIB_OK);
        /* The product of a row scale and a tensor scale is rounded. */
        bool exact = !matrix->row_scales || !matrix->tensor_scales;
        for (int64_t i = 0; exact && i < matrix->rows * matrix->cols; i++)
            EXPECT(read[i] == values[i] || (isnan(read[i]) && isnan(values[i])));
        free(read);
        nib_layer_free(layer);
    } else {
        EXPECT(strstr(nib_last_error(), "cannot be a tensor's scale"));
    }
    nib_model_close(again);
    nib_model_close(stored);
}

static void read_expert(const nib_model *model, int64_t index, const nib_layer_info *info,
                        int32_t expert) {
    nib_layer *layer;
    if (nib_layer_load(model, index, expert, &layer) != NIB_OK)
        return;
    EXPECT(!info->unsupported && layer->weights->rows == info->n &&
           layer->weights->cols == info->k);
    EXPECT(!layer->bias == !info->has_bias);
    float *values = malloc(info->n * info->k * sizeof *values);
    EXPECT(nib_dequantize(layer->weights, values) == NIB_OK);
    store_and_read(layer->weights, values);
    if (layer->bias)
        touch(layer->bias, info->n * (layer->bias_type == NIB_F32 ? 4 : 2));
    free(values);
    nib_layer_free(layer);
}

static void read_contents(const nib_model *model) {
    nib_tensor stored = {.size = sizeof stored};
    for (int64_t i = 0, found; nib_tensor_get(model, i, &stored) == NIB_OK; i++) {
        EXPECT(nib_tensor_find(model, stored.name, &found) == NIB_OK && found == i);
        touch(stored.data, stored.bytes);
        EXPECT(!stored.layer || nib_layer_find(model, stored.layer, &found) == NIB_OK);
    }
    nib_layer_info info = {.size = sizeof info};
    for (int64_t i = 0, found; nib_layer_get(model, i, &info) == NIB_OK; i++) {
        EXPECT(nib_layer_find(model, info.name, &found) == NIB_OK);
        read_expert(model, i, &info, 0);
        if (info.experts > 1)
            read_expert(model, i, &info, info.experts - 1);
        char *block = strdup(info.name);
        for (char *dot; (dot = strrchr(block, '.'));) {
            *dot = '\0';
            nib_experts_find(model, block, &(nib_experts_info){.size = sizeof(nib_experts_info)});
        }
        free(block);
    }
}

void read_model(const char *name) {
    nib_model *model;
    if (nib_model_open(scratch_path(name), &model) == NIB_OK)
        read_contents(model);
    else
        EXPECT(!model && strstr(nib_last_error(), scratch_path("")));
    nib_model_close(model);
    scratch_clear();
}
