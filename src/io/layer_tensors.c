/* Finds and checks the tensors that belong to a layer, for every convention. */

#include "layer.h"

static const nib_format integer_formats[] = {
    [2] = NIB_INT2, [3] = NIB_INT3, [4] = NIB_INT4, [8] = NIB_INT8};

nib_format integer_format(int64_t bits) {
    return bits > 0 && bits < NIB_COUNT(integer_formats) ? integer_formats[bits] : NIB_FORMAT_NONE;
}

int integer_bits(nib_format format) {
    for (int bits = 0; bits < NIB_COUNT(integer_formats); bits++)
        if (integer_formats[bits] == format)
            return bits;
    return 0;
}

const tensor *layer_part(layer *l, const char *suffix) {
    const tensor *part = model_tensor(l->model, phrase_of("%s%s", l->name, suffix).text);
    if (part && l->part_count < MAX_PARTS)
        l->parts[l->part_count++] = part;
    return part;
}

nib_status layer_required_part(layer *l, const char *suffix, const tensor **part) {
    *part = layer_part(l, suffix);
    return *part ? NIB_OK
                 : TENSOR_ERROR(l->codes, "it needs %s%s, which is missing", l->name, suffix);
}

const tensor *scales_beside(const nib_model *model, const tensor *weight) {
    const tensor *scales = model_tensor(model, phrase_of("%s_scale", weight->name).text);
    return scales ? scales : model_tensor(model, phrase_of("%s_scale_inv", weight->name).text);
}

nib_status layer_keep_refusal(layer *l, nib_status status) {
    if (status != NIB_ERROR_UNSUPPORTED && status != NIB_ERROR_FILE)
        return status;
    l->refused_as = status;
    l->unsupported = strdup(nib_last_error());
    return l->unsupported ? NIB_OK : OUT_OF_MEMORY();
}

nib_status layer_check_supported(const layer *l) {
    if (l->refused_as == NIB_ERROR_FILE) /* whose message names the file and the tensor */
        return nib_set_error(NIB_ERROR_FILE, "%s", l->unsupported);
    return l->unsupported ? UNSUPPORTED("%s: layer %s: %s", l->model->path, l->name, l->unsupported)
                          : NIB_OK;
}

nib_status layer_set_shape(layer *l, int64_t n, int64_t k) {
    if (n < 1 || k < 1 || n > INT32_MAX || k > INT32_MAX)
        return TENSOR_ERROR(l->codes,
                            "the layer's shape is %" PRId64 " x %" PRId64
                            ", but N and K run from 1 to 2^31 - 1",
                            n, k);
    l->n = n;
    l->k = k;
    return NIB_OK;
}

nib_status layer_scalar(layer *l, const char *suffix, const tensor **part) {
    *part = layer_part(l, suffix);
    if (!*part)
        return NIB_OK;
    NIB_TRY(tensor_expect_type(*part, DTYPES_FLOAT));
    return (*part)->count == 1 ? NIB_OK : tensor_expect_shape(*part, 1, (const int64_t[]){1});
}
