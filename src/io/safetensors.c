/* The safetensors container: a u64 header length, a JSON header, then the tensors' bytes, which
 * fill the rest of the file with no gap or overlap. */
#include "model.h"

enum { LENGTH_BYTES = 8 };

static nib_status read_header_length(const mapped_file *file, uint64_t *length) {
    if (file->bytes < LENGTH_BYTES)
        return FILE_ERROR(file->path, "cut short: %zu bytes cannot hold a safetensors header",
                          file->bytes);
    memcpy(length, file->data, LENGTH_BYTES);
    if (*length > TABLE_LIMITS.bytes) {
        phrase cause = phrase_of("its header of %" PRIu64 " bytes is over the limit of %zu",
                                 *length, TABLE_LIMITS.bytes);
        refuse_other_file(file, "safetensors", cause.text);
        return NIB_ERROR_FILE;
    }
    if (*length > file->bytes - LENGTH_BYTES)
        return FILE_ERROR(file->path,
                          "cut short: the header needs %" PRIu64 " bytes, and %zu are there",
                          *length, file->bytes - LENGTH_BYTES);
    return NIB_OK;
}

/* -1 for anything but a whole number from 0. */
static int64_t natural_at(const json_t *array, size_t index) {
    const json_t *item = json_array_get(array, index);
    return json_is_integer(item) ? max_i64(json_integer_value(item), -1) : -1;
}

static nib_status read_shape(const json_t *shape, tensor *t) {
    if (!json_is_array(shape))
        return TENSOR_ERROR(t, "it has no shape");
    if (json_array_size(shape) > NIB_MAX_RANK)
        return TENSOR_ERROR(t, "its shape has %zu dimensions, and the limit is %d",
                            json_array_size(shape), NIB_MAX_RANK);
    t->rank = (int32_t)json_array_size(shape);
    for (int32_t i = 0; i < t->rank; i++) {
        t->shape[i] = natural_at(shape, (size_t)i);
        if (t->shape[i] < 0)
            return TENSOR_ERROR(t, "dimension %d of its shape is not a whole number from 0", i);
    }
    return tensor_count_elements(t);
}

static nib_status read_entry(const json_t *entry, const uint8_t *body, int64_t body_bytes,
                             tensor *t) {
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    if (!type)
        return TENSOR_ERROR(t, "it has no dtype");
    t->type = dtype_find(type);
    if (!t->type)
        return TENSOR_ERROR(t, "unknown dtype \"%.*s\"", quoted_length(type), type);
    NIB_TRY(read_shape(json_object_get(entry, "shape"), t));

    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin = natural_at(offsets, 0), end = natural_at(offsets, 1);
    if (json_array_size(offsets) != 2 || begin < 0 || end < begin)
        return TENSOR_ERROR(t, "its data_offsets are not [begin, end] with 0 <= begin <= end");
    int64_t bits = t->count * t->type->bits;
    if (bits % 8 != 0 || bits / 8 != end - begin)
        return TENSOR_ERROR(
            t, "its shape and type %s need %" PRId64 " bytes, but its data_offsets span %" PRId64,
            type, ceil_div(bits, 8), end - begin);
    if (end > body_bytes)
        return TENSOR_ERROR(t, "the file is cut short: it ends %" PRId64 " bytes too early for it",
                            end - body_bytes);
    t->offset = (uint64_t)begin;
    t->data = body + begin;
    t->bytes = (size_t)(end - begin);
    return NIB_OK;
}

static nib_status check_coverage(const mapped_file *file, const uint8_t *body, tensor *tensors,
                                 int64_t count) {
    tensors_sort_by_offset(tensors, count);
    const uint8_t *next = body;
    for (const tensor *t = tensors; t < tensors + count; t++) {
        if (t->data < next)
            return TENSOR_ERROR(t, "its data overlaps that of %s", t[-1].name);
        if (t->data > next)
            return TENSOR_ERROR(t, "the %td bytes before it belong to no tensor", t->data - next);
        next += t->bytes;
    }
    if (next != file->data + file->bytes)
        return FILE_ERROR(file->path, "the last %td bytes belong to no tensor",
                          file->data + file->bytes - next);
    return NIB_OK;
}

static nib_status read_entries(nib_model *model, const mapped_file *file, json_t *header,
                               const uint8_t *body) {
    if (!json_is_object(header))
        return FILE_ERROR(file->path, "the header is not a JSON object");
    int64_t first = model->tensor_count;
    NIB_TRY(model_reserve_tensors(model, (int64_t)json_object_size(header)));

    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (!strcmp(name, "__metadata__"))
            continue;
        if (strlen(name) > MAX_NAME_BYTES)
            return FILE_ERROR(file->path, "tensor %.*s...: its name is over the limit of %d bytes",
                              quoted_length(name), name, MAX_NAME_BYTES);
        tensor *t = &model->tensors[model->tensor_count++];
        *t = (tensor){.name = strdup(name), .file = file->path};
        CHECK_ALLOCATED(t->name);
        NIB_TRY(read_entry(entry, body, file->data + file->bytes - body, t));
    }
    return check_coverage(file, body, model->tensors + first, model->tensor_count - first);
}

nib_status safetensors_read(nib_model *model, const mapped_file *file) {
    uint64_t length;
    NIB_TRY(read_header_length(file, &length));
    const uint8_t *text = file->data + LENGTH_BYTES;
    json_error_t error;
    json_t *header;
    NIB_TRY(parse_json(file->path, (const char *)text, length, TABLE_LIMITS.items,
                       JSON_REJECT_DUPLICATES | JSON_DECODE_ANY, &header, &error));
    if (!header)
        return FILE_ERROR(file->path, "the header is not valid JSON at byte %d: %s", error.position,
                          error.text);
    nib_status status = read_entries(model, file, header, text + length);
    json_decref(header);
    return status;
}
