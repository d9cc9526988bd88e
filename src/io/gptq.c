/* GPTQ and AWQ. Both have `scales` [groups, N] and `qzeros` [groups, N * bits / 32].
 * GPTQ's `qweight` is [K * bits / 32, N], and AWQ's is [K, N / 8]. */
#include "layer.h"

static nib_status describe_awq(layer *l, int64_t n) {
    l->convention = "awq";
    l->encoding.format = NIB_INT4;
    l->encoding.flags = NIB_HAS_ZERO_POINTS;
    l->code_order = CODES_AWQ;
    l->zero_order = ZEROS_AWQ;
    NIB_TRY(layer_set_shape(l, n, l->codes->shape[0]));
    return tensor_expect_matrix(l->codes, DTYPE_I32, l->k, ceil_div(n, 8));
}

static nib_status describe_gptq(const nib_model *model, layer *l, int64_t n) {
    const model_config *config = &model->config;
    l->code_order = CODES_TRANSPOSED;
    l->zero_order = ZEROS_PACKED_BY_ROW;
    l->encoding.flags = config->symmetric ? 0 : NIB_HAS_ZERO_POINTS;
    l->group_index = layer_part(model, l, ".g_idx");

    int64_t words = l->codes->shape[0], bits = integer_bits(l->scheme.encoding.format);
    if (!bits && l->group_index)
        bits = words * 32 / max_i64(l->group_index->count, 1);
    if (!bits)
        bits = l->zeros->shape[1] * 32 / max_i64(n, 1);
    l->encoding.format = integer_format(bits);
    if (l->encoding.format == NIB_FORMAT_NONE)
        return TENSOR_ERROR(l->codes, "its shape gives %" PRId64 " bits, not 2, 3, 4 or 8", bits);
    NIB_TRY(layer_set_shape(l, n, l->group_index ? l->group_index->count : words * 32 / bits));
    return tensor_expect_matrix(l->codes, DTYPE_I32, ceil_div(l->k * bits, 32), n);
}

/* Only a config tells the versions apart, except in symmetric layers: read as version 1, version
 * 2's zero points would all be one past the centre, which no quantiser writes. */
static bool is_version_2(const model_config *config, const layer *l) {
    if (config->method == METHOD_GPTQ)
        return config->gptq_v2;
    int bits = integer_bits(l->encoding.format);
    for (int64_t group = 0; group < l->zeros->shape[0]; group++)
        for (int64_t n = 0; n < l->n; n++)
            if (code_at(l->zeros->data + group * 4 * l->zeros->shape[1], 4, bits, n) !=
                (1U << bits) / 2)
                return false;
    return true;
}

nib_status describe_qweight(const nib_model *model, layer *l) {
    NIB_TRY(layer_required_part(model, l, ".scales", &l->scales));
    NIB_TRY(layer_required_part(model, l, ".qzeros", &l->zeros));
    int64_t groups = l->scales->shape[0], n = l->scales->shape[1];
    NIB_TRY(tensor_expect_matrix(l->scales, DTYPES_FLOAT, groups, n));

    quant_method method = model->config.method;
    bool awq = method == METHOD_AWQ || (method != METHOD_GPTQ && l->codes->shape[1] * 8 == n);
    NIB_TRY(awq ? describe_awq(l, n) : describe_gptq(model, l, n));
    NIB_TRY(tensor_expect_matrix(l->zeros, DTYPE_I32, groups,
                                 ceil_div(n * integer_bits(l->encoding.format), 32)));
    if (!awq) {
        l->zero_offset = is_version_2(&model->config, l) ? 0 : 1;
        l->convention = l->zero_offset ? "gptq" : "gptq-v2";
    }
    l->offset_binary = true;
    l->grid.transposed = true;
    return layer_set_grid(l, n, groups, awq ? GROUPS_WHOLE : GROUPS_RAGGED);
}
