#include "harness.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "io/model.h"

enum { MAX_FILES = 4, MAX_DATA_BYTES = 1 << 16 };

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0 : (fprintf(stderr, "%s: %s\n", #condition, nib_last_error()), abort()))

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

static char folder[] = "/dev/shm/nibble-fuzz-XXXXXX", paths[MAX_FILES][PATH_MAX];
static int path_count;

static void remove_folder(void) { rmdir(folder); }

static FILE *create(const char *name) {
    static bool made;
    EXPECT(made || (mkdtemp(folder) && atexit(remove_folder) == 0));
    made = true;
    snprintf(paths[path_count], PATH_MAX, "%s/%s", folder, name);
    FILE *file = fopen(paths[path_count++], "wb");
    EXPECT(file);
    return file;
}

void put_file(const char *name, const uint8_t *data, size_t size) {
    FILE *file = create(name);
    fwrite(data, 1, size, file);
    fclose(file);
}

/* Returns the tensor's bytes, or 0 for a line that is left out. */
static int64_t add_entry(json_t *header, char *line, int64_t offset) {
    const char *name = strsep(&line, " "), *type = strsep(&line, " ");
    if (!type || !dtype_find(type) || json_object_get(header, name))
        return 0;
    int64_t bits = dtype_find(type)->bits;
    json_t *shape = json_array();
    for (const char *word; bits <= INT32_MAX && (word = strsep(&line, " "));) {
        int64_t extent = strtol(word, NULL, 10) & INT32_MAX;
        json_array_append_new(shape, json_integer(extent));
        bits *= extent;
    }
    json_t *entry = json_pack("{s:s, s:o, s:[I, I]}", "dtype", type, "shape", shape, "data_offsets",
                              (json_int_t)offset, (json_int_t)offset + bits / 8);
    bool added = offset + bits / 8 <= MAX_DATA_BYTES && json_object_set(header, name, entry) == 0;
    json_decref(entry);
    return added ? bits / 8 : 0;
}

void put_listed_tensors(const char *name, const uint8_t *data, size_t size) {
    const uint8_t *blank = memmem(data, size, "\n\n", 2), *filler = blank ? blank + 2 : data + size;
    char *listing = strndup((const char *)data, filler - data), *rest = listing;
    json_t *header = json_object();
    int64_t bytes = 0, period = data + size - filler;
    for (char *line; (line = strsep(&rest, "\n"));)
        bytes += add_entry(header, line, bytes);

    char *text = json_dumps(header, JSON_COMPACT);
    uint64_t length = strlen(text);
    FILE *file = create(name);
    fwrite(&length, sizeof length, 1, file);
    fputs(text, file);
    for (int64_t done = 0; period && done < bytes; done += period)
        fwrite(filler, 1, min_i64(period, bytes - done), file);
    fclose(file);
    free(text);
    free(listing);
    json_decref(header);
}

static void touch(const void *array, size_t bytes) {
    const volatile uint8_t *at = array;
    if (bytes)
        (void)(at[0] + at[bytes - 1]);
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
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    nib_model *model;
    if (nib_model_open(path, &model) == NIB_OK)
        read_contents(model);
    else
        EXPECT(!model && strstr(nib_last_error(), folder));
    nib_model_close(model);
    while (path_count)
        unlink(paths[--path_count]);
}
