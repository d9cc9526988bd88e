/* Writes a safetensors header, so that the tensors can then be written in any order. */
#include "output.h"

enum { LENGTH_BYTES = 8, WIDEST_TYPE = 8 };

const char *float_dtype(nib_format format) {
    return format == NIB_F32 ? "F32" : format == NIB_BF16 ? "BF16" : "F16";
}

stored_tensor stored_like(const char *name, const nib_tensor *tensor) {
    stored_tensor stored = {name, tensor->dtype, tensor->rank, .bytes = (int64_t)tensor->bytes};
    memcpy(stored.shape, tensor->shape, sizeof stored.shape);
    return stored;
}

/* The largest power of two that divides the tensor's size. Laying tensors out from the largest down
 * aligns each to its type with no gaps, which the format forbids. */
static int64_t alignment(const stored_tensor *tensor) {
    int64_t bytes = tensor->bytes | WIDEST_TYPE;
    return bytes & -bytes;
}

static void add_entry(json_t *header, const stored_tensor *tensor) {
    json_t *shape = json_array();
    for (int32_t i = 0; i < tensor->rank; i++)
        json_array_append_new(shape, json_integer(tensor->shape[i]));
    if (json_object_get(header, tensor->name))
        die(EXIT_BAD_INPUT, "the output would hold tensor %s twice", tensor->name);
    json_t *entry =
        json_pack("{s:s, s:o, s:[II]}", "dtype", tensor->dtype, "shape", shape, "data_offsets",
                  (json_int_t)tensor->offset, (json_int_t)tensor->offset + tensor->bytes);
    if (json_object_set_new(header, tensor->name, entry) != 0)
        die(EXIT_BAD_INPUT, "out of memory");
}

int safetensors_create(const char *path, stored_tensor *tensors, int64_t count) {
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", "pt");
    int64_t end = 0;
    for (int64_t width = WIDEST_TYPE; width > 0; width /= 2) {
        for (stored_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
            if (alignment(tensor) != width)
                continue;
            tensor->offset = end;
            end += tensor->bytes;
            add_entry(header, tensor);
        }
    }

    size_t length = json_dumpb(header, NULL, 0, JSON_COMPACT);
    int64_t padded = ceil_div((int64_t)length, WIDEST_TYPE) * WIDEST_TYPE;
    char *spelled = memset(allocate((size_t)padded, 1), ' ', (size_t)padded);
    json_dumpb(header, spelled, length, JSON_COMPACT);
    int file = output_open(path);
    output_write(file, 0, &padded, LENGTH_BYTES);
    output_write(file, LENGTH_BYTES, spelled, (size_t)padded);
    for (int64_t i = 0; i < count; i++)
        tensors[i].offset += LENGTH_BYTES + padded;
    free(spelled);
    json_decref(header);
    return file;
}
