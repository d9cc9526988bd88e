/* The public functions: argument checks over the model's tables. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/float_mode.h"
#include "store.h"

#define REQUIRE(pointer)                                                                           \
    NIB_TRY((pointer) ? NIB_OK : BAD_ARGUMENT("%s: %s is NULL", __func__, #pointer))

static nib_status check_index(const char *what, int64_t index, int64_t count) {
    if (index >= 0 && index < count)
        return NIB_OK;
    return BAD_ARGUMENT("%s is %" PRId64 ", but must be from 0 and below %" PRId64, what, index,
                        count);
}

/* The sizeof of each struct when it was first released. A new field starts at or after it, because
 * an older caller's tail padding may hold anything. */
enum {
    FIRST_TENSOR = 120,
    FIRST_LAYER_INFO = 88,
    FIRST_EXPERTS_INFO = 32,
    FIRST_STORED_LAYER = 40,
    LARGEST_STRUCT = 4096
};

static nib_status check_size(const char *type, size_t size, size_t first) {
    if (size >= first && size <= LARGEST_STRUCT)
        return NIB_OK;
    return BAD_ARGUMENT("%s.size is %zu, but must be its sizeof, %zu to %d", type, size, first,
                        LARGEST_STRUCT);
}

static nib_status keep_if_ok(nib_status status, nib_model **model) {
    if (status != NIB_OK) {
        nib_model_close(*model);
        *model = NULL;
    }
    return status;
}

static nib_status new_model(const char *path, nib_model **model) {
    *model = calloc(1, sizeof **model);
    CHECK_ALLOCATED(*model);
    (*model)->path = strdup(path);
    return keep_if_ok((*model)->path ? NIB_OK : OUT_OF_MEMORY(), model);
}

nib_status nib_model_open(const char *path, nib_model **model) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(model);
    *model = NULL;
    REQUIRE(path);
    NIB_TRY(new_model(path, model));
    NIB_TRY(keep_if_ok(model_read_files(*model), model));
    return keep_if_ok(layers_discover(*model), model);
}

static nib_status add_given_tensor(nib_model *model, const nib_tensor *given) {
    if (!given->name || !given->dtype || (!given->data && given->bytes))
        return BAD_ARGUMENT("tensors[%" PRId64 "] lacks its name, dtype or data",
                            model->tensor_count);
    tensor *t = &model->tensors[model->tensor_count++];
    *t = (tensor){.name = strdup(given->name),
                  .file = model->path,
                  .type = dtype_find(given->dtype),
                  .rank = given->rank,
                  .data = given->data,
                  .bytes = given->bytes};
    CHECK_ALLOCATED(t->name);
    if (strlen(t->name) > MAX_NAME_BYTES)
        return TENSOR_ERROR(t, "its name is over the limit of %d bytes", MAX_NAME_BYTES);
    if (!t->type)
        return TENSOR_ERROR(t, "unknown dtype \"%s\"", given->dtype);
    NIB_TRY(check_index("a tensor's rank", t->rank, NIB_MAX_RANK + 1));
    for (int32_t i = 0; i < t->rank; i++)
        NIB_TRY(check_index("a tensor's dimension", t->shape[i] = given->shape[i], INT64_MAX));
    NIB_TRY(tensor_count_elements(t));
    if (t->bytes != (size_t)ceil_div(t->count * t->type->bits, 8))
        return TENSOR_ERROR(t, "its shape and type do not make %zu bytes", t->bytes);
    return NIB_OK;
}

static nib_status add_given_tensors(nib_model *model, const nib_tensor *tensors, int64_t count) {
    NIB_TRY(check_index("count", count, INT32_MAX));
    NIB_TRY(count ? check_size("nib_tensor", tensors->size, FIRST_TENSOR) : NIB_OK);
    NIB_TRY(model_reserve_tensors(model, count));
    for (int64_t i = 0; i < count; i++)
        NIB_TRY(add_given_tensor(model, (const void *)((const char *)tensors + i * tensors->size)));
    NIB_TRY(model_sort_tensors(model));
    return layers_discover(model);
}

nib_status nib_model_create(const char *label, const nib_tensor *tensors, int64_t count,
                            const nib_encoding *encoding, nib_model **model) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(model);
    *model = NULL;
    REQUIRE(label);
    REQUIRE(tensors);
    if (encoding)
        NIB_TRY(nib_matrix_bytes(&(nib_matrix){sizeof(nib_matrix), *encoding}, NULL, NULL));
    NIB_TRY(new_model(label, model));
    model_config *config = &(*model)->config;
    if (encoding)
        config->schemes[config->scheme_count++] = (scheme){*encoding, .exact = true};
    return keep_if_ok(add_given_tensors(*model, tensors, count), model);
}

nib_status nib_model_create_like(const nib_model *like, const nib_tensor *tensors, int64_t count,
                                 nib_model **model) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(model);
    *model = NULL;
    REQUIRE(like);
    REQUIRE(tensors);
    NIB_TRY(new_model(like->path, model));
    (*model)->config = like->config;
    (*model)->config.text = NULL;
    json_incref(like->config.named);
    return keep_if_ok(add_given_tensors(*model, tensors, count), model);
}

void nib_model_close(nib_model *model) {
    if (!model)
        return;
    layers_free(model);
    for (int64_t i = 0; i < model->tensor_count; i++) {
        free(model->tensors[i].name);
        free(model->tensors[i].owned);
    }
    for (int64_t i = 0; i < model->file_count; i++)
        file_unmap(&model->files[i]);
    free(model->tensors);
    free(model->files);
    free(model->config.text);
    json_decref(model->config.named);
    free(model->path);
    free(model);
}

const char *nib_model_config(const nib_model *model) { return model ? model->config.text : NULL; }

const char *nib_model_file(const nib_model *model, int64_t index) {
    return model && index >= 0 && index < model->file_count ? model->files[index].path : NULL;
}

int64_t nib_tensor_count(const nib_model *model) { return model ? model->tensor_count : 0; }

nib_status nib_tensor_get(const nib_model *model, int64_t index, nib_tensor *info) {
    REQUIRE(model);
    REQUIRE(info);
    NIB_TRY(check_size("nib_tensor", info->size, FIRST_TENSOR));
    NIB_TRY(check_index("the tensor index", index, model->tensor_count));
    const tensor *t = &model->tensors[index];
    NIB_TRY(model_check_mapped(model, t));
    nib_tensor full = {.size = sizeof full,
                       .name = t->name,
                       .file = t->file,
                       .dtype = t->type->name,
                       .format = t->type->block ? NIB_FORMAT_NONE : t->type->format,
                       .rank = t->rank,
                       .data = t->data,
                       .bytes = t->bytes,
                       .layer = t->layer,
                       .is_calibration = tensor_is_calibration(t)};
    memcpy(full.shape, t->shape, sizeof t->shape);
    struct_write(info, info->size, &full, sizeof full);
    return NIB_OK;
}

nib_status nib_tensor_find(const nib_model *model, const char *name, int64_t *index) {
    REQUIRE(model);
    REQUIRE(name);
    REQUIRE(index);
    const tensor *t = model_tensor(model, name);
    if (!t)
        return BAD_ARGUMENT("%s has no tensor %s", model->path, name);
    *index = t - model->tensors;
    return NIB_OK;
}

nib_status nib_tensor_evict(const nib_model *model, int64_t index) {
    REQUIRE(model);
    NIB_TRY(check_index("the tensor index", index, model->tensor_count));
    const tensor *t = &model->tensors[index];
    const mapped_file *file = model_file_of(model, t);
    if (!file) /* the memory is not a file's, so it could not be read again */
        return NIB_OK;
    /* A fault can map a whole huge page of the file, so reading one tensor maps its neighbours. */
    enum { FAULT_BYTES = 2 << 20 };
    int64_t offset = t->data - file->data,
            start = max_i64(offset / FAULT_BYTES - 1, 0) * FAULT_BYTES;
    int64_t end = min_i64(offset + (int64_t)t->bytes + FAULT_BYTES, (int64_t)file->bytes);
    /* Only advice: pages that the caller has locked stay. */
    madvise((void *)(file->data + start), (size_t)(end - start), MADV_DONTNEED);
    return NIB_OK;
}

int64_t nib_layer_count(const nib_model *model) { return model ? model->layer_count : 0; }

static nib_status check_layer_index(const nib_model *model, int64_t index) {
    return check_index("the layer index", index, model->layer_count + model->gathered_count);
}

nib_status nib_layer_get(const nib_model *model, int64_t index, nib_layer_info *info) {
    REQUIRE(model);
    REQUIRE(info);
    NIB_TRY(check_size("nib_layer_info", info->size, FIRST_LAYER_INFO));
    NIB_TRY(check_layer_index(model, index));
    const layer *l = &model->layers[index];
    nib_layer_info full = {.size = sizeof full,
                           .name = l->name,
                           .convention = l->convention,
                           .unsupported = l->unsupported,
                           .encoding = l->encoding,
                           .experts = l->experts,
                           .n = l->n,
                           .k = l->k,
                           .bytes = l->bytes,
                           .has_bias = l->bias != NULL,
                           .halves = l->halves,
                           .acts = l->acts};
    struct_write(info, info->size, &full, sizeof full);
    return NIB_OK;
}

/* The first layer whose name holds `name`, or is held by it. */
static const layer *similar_layer(const nib_model *model, const char *name) {
    for (const layer *l = model->layers; l < model->layers + model->layer_count; l++)
        if (strstr(l->name, name) || strstr(name, l->name))
            return l;
    return model->layer_count ? model->layers : NULL;
}

nib_status nib_layer_find(const nib_model *model, const char *name, int64_t *index) {
    REQUIRE(model);
    REQUIRE(name);
    REQUIRE(index);
    const layer *l = layers_find(model, name);
    if (l) {
        *index = l - model->layers;
        return NIB_OK;
    }
    l = similar_layer(model, name);
    return BAD_ARGUMENT("%s has no layer %s; it has %s%s", model->path, name,
                        l ? "layers such as " : "none", l ? l->name : "");
}

nib_status nib_experts_find(const nib_model *model, const char *name, nib_experts_info *info) {
    REQUIRE(model);
    REQUIRE(name);
    REQUIRE(info);
    NIB_TRY(check_size("nib_experts_info", info->size, FIRST_EXPERTS_INFO));
    nib_experts_info full = {.size = sizeof full};
    NIB_TRY(experts_find(model, name, &full));
    struct_write(info, info->size, &full, sizeof full);
    return NIB_OK;
}

nib_status nib_layer_load(const nib_model *model, int64_t index, int32_t expert,
                          nib_layer **loaded) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(loaded);
    *loaded = NULL;
    REQUIRE(model);
    NIB_TRY(check_layer_index(model, index));
    const layer *l = &model->layers[index];
    NIB_TRY(layer_check_supported(l));
    NIB_TRY(check_index("the expert", expert, l->experts));
    return layer_load(l, expert, loaded);
}

static nib_status check_storage(nib_storage storage) {
    return check_index("storage", storage, NIB_STORE_COMPRESSED_TENSORS + 1);
}

/* Fills in the strides. Without `data`, only the shape and the outer scales count. */
static nib_status check_stored(nib_matrix *m) {
    size_t data, scales;
    NIB_TRY(nib_matrix_bytes(m, &data, &scales));
    if (!m->rows || !m->cols || m->scale_layout || m->slices > 1)
        return UNSUPPORTED("weights must have rows, columns, row-major scales and one slice");
    bool has_zeros = m->encoding.flags & NIB_HAS_ZERO_POINTS,
         has_order = m->encoding.flags & NIB_HAS_COLUMN_ORDER;
    if ((m->data && scales && !m->scales) || has_zeros != !!m->zero_points ||
        has_order != !!m->column_order)
        return BAD_ARGUMENT("weights has other arrays than its encoding needs");
    m->data_stride = (int64_t)data / m->rows;
    m->scale_stride = (int64_t)scales / ceil_div(m->rows, max_i64(m->encoding.group_rows, 1));
    return NIB_OK;
}

nib_status nib_matrix_store(const nib_matrix *weights, nib_storage storage, nib_model **tensors) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(tensors);
    *tensors = NULL;
    NIB_TRY(check_storage(storage));
    NIB_TRY(nib_matrix_bytes(weights, NULL, NULL));
    nib_matrix m;
    struct_write(&m, sizeof m, weights, weights->size);
    NIB_TRY(check_stored(&m));
    NIB_TRY(new_model("the stored matrix", tensors));
    return keep_if_ok(store_matrix(*tensors, &m, storage == NIB_STORE_COMPRESSED_TENSORS), tensors);
}

nib_status nib_config_store(const nib_stored_layer *layers, int64_t count, nib_storage storage,
                            char *text, size_t capacity, size_t *length) {
    REQUIRE(layers);
    REQUIRE(length);
    NIB_TRY(check_storage(storage));
    NIB_TRY(count > 0 ? check_size("nib_stored_layer", layers->size, FIRST_STORED_LAYER) : NIB_OK);
    json_t *config = store_config(layers, count, storage == NIB_STORE_COMPRESSED_TENSORS);
    *length = config ? json_dumpb(config, text, text ? capacity : 0, JSON_INDENT(2)) : 0;
    json_decref(config);
    if (!*length)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory, or a name is not UTF-8 text");
    if (text && *length < capacity)
        text[*length] = '\0';
    return NIB_OK;
}
