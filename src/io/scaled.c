/* Layers stored row by row: unquantised, ModelOpt, compressed-tensors, DeepSeek and GPT-OSS. */
#include "store.h"

enum { MX_BLOCK = 32, NVFP4_BLOCK = 16 };

static const char compressed_tensors[] = "compressed-tensors", deepseek[] = "deepseek";

/* More dimensions are a convolution or stacked experts, and fewer are a mistake. */
static nib_status check_is_matrix(const tensor *codes) {
    if (codes->rank > 2)
        return UNSUPPORTED("quantised weights with %d dimensions are not supported", codes->rank);
    return codes->rank == 2
               ? NIB_OK
               : TENSOR_ERROR(codes, "its shape has %d dimensions, not 2", codes->rank);
}

static bool is_conv1d(const layer *l) {
    return l->model->config.conv1d && is_listed("c_attn q_attn c_fc c_proj", last_word(l->name));
}

/* ModelOpt's tensor scale, which Nibble stores beside any format, and for each row if need be. */
static nib_status find_outer_scale(layer *l) {
    const tensor *t = layer_part(l, ".weight_scale_2");
    if (!t)
        return NIB_OK;
    NIB_TRY(tensor_expect_type(t, DTYPES_FLOAT));
    bool per_row = t->count > 1 && t->count == l->n && t->shape[0] == l->n;
    *(per_row ? &l->row_scales : &l->tensor_scale) = t;
    return per_row || t->count == 1 ? NIB_OK : tensor_expect_shape(t, 1, (const int64_t[]){1});
}

/* It is for activations in the `usual` format, unless the scheme says otherwise. Nibble's
 * activations are symmetric, so one with a zero point is of no use. */
static nib_status find_input_scale(layer *l, const char *suffix, nib_format usual) {
    l->input_format = l->scheme->input_format ? l->scheme->input_format : usual;
    if (layer_part(l, ".input_zero_point") && integer_bits(l->input_format))
        l->input_format = NIB_FORMAT_NONE;
    return layer_scalar(l, suffix, &l->input_scale);
}

/* Nibble's own record of the encoding outranks the config. */
static nib_status find_encoding(layer *l) {
    const tensor *t = layer_part(l, ".weight_encoding");
    if (!t)
        return NIB_OK;
    NIB_TRY(tensor_expect_type(t, DTYPE_I32));
    NIB_TRY(tensor_expect_shape(t, 1, (const int64_t[]){sizeof(nib_encoding) / 4}));
    nib_matrix probe = {.size = sizeof probe};
    memcpy(&probe.encoding, t->data, sizeof probe.encoding);
    if (nib_matrix_bytes(&probe, NULL, NULL) != NIB_OK)
        return TENSOR_ERROR(t, "%s", nib_last_error());
    l->stated = probe.encoding;
    l->exact = true;
    return NIB_OK;
}

static nib_status describe_plain(layer *l) {
    const tensor *scales = scales_beside(l->model, l->codes);
    if (scales && !l->model->config.uncompressed)
        return UNSUPPORTED("tensor %s is %s, which needs no scales, but there is a %s",
                           l->codes->name, l->codes->type->name, scales->name);
    bool transposed = is_conv1d(l);
    l->convention = transposed ? "conv1d" : "plain";
    l->code_order = transposed ? CODES_TRANSPOSED : CODES_BY_ROW;
    l->encoding.format = l->codes->type->format;
    NIB_TRY(layer_set_shape(l, l->codes->shape[transposed], l->codes->shape[!transposed]));
    NIB_TRY(find_outer_scale(l));
    if (l->tensor_scale || l->row_scales)
        l->convention = "nibble";
    return NIB_OK;
}

/* Rows of ggml's blocks, as bytes. Only the scheme tells their type. */
static nib_status describe_gguf_rows(layer *l) {
    enum { COLS = 256 }; /* whole blocks of any type */
    nib_matrix row = {sizeof row, {l->stated.format}, .rows = 1, .cols = COLS};
    size_t bytes;
    l->convention = "nibble";
    l->encoding = row.encoding;
    NIB_TRY(tensor_expect_type(l->codes, DTYPE_U8));
    NIB_TRY(nib_matrix_bytes(&row, &bytes, NULL));
    row.cols = min_i64(l->codes->shape[1], INT64_MAX / COLS) * COLS / (int64_t)bytes;
    NIB_TRY(layer_set_shape(l, l->codes->shape[0], row.cols));
    if (nib_matrix_bytes(&row, &bytes, NULL) != NIB_OK || (int64_t)bytes != l->codes->shape[1])
        return TENSOR_ERROR(l->codes, "its rows of %" PRId64 " bytes are not whole %s blocks",
                            l->codes->shape[1], nib_format_name(row.encoding.format));
    return find_outer_scale(l);
}

static nib_status describe_blocks(layer *l, nib_format format) {
    int block = format == NIB_NVFP4 ? NVFP4_BLOCK : MX_BLOCK;
    l->encoding.format = format;
    if (l->k % block != 0)
        return TENSOR_ERROR(l->codes, "K = %" PRId64 " is not a whole number of %s blocks of %d",
                            l->k, nib_format_name(format), block);
    return tensor_expect_matrix(l->scales, format == NIB_NVFP4 ? DTYPE_E4M3 : DTYPES_EXPONENT, l->n,
                                l->k / block);
}

/* compressed-tensors stores the reciprocals of ModelOpt's two scalars. */
static nib_status describe_fp4(layer *l, bool reciprocals) {
    const char *scale_name = reciprocals ? ".weight_global_scale" : ".weight_scale_2";
    NIB_TRY(layer_set_shape(l, l->codes->shape[0], l->codes->shape[1] * l->codes->type->bits / 4));
    if (tensor_is(l->scales, DTYPES_EXPONENT) && l->scales->shape[1] * NVFP4_BLOCK != l->k) {
        NIB_TRY(describe_blocks(l, NIB_MXFP4));
        NIB_TRY(find_input_scale(l, ".input_scale", NIB_FORMAT_NONE));
        return find_outer_scale(l);
    }
    NIB_TRY(describe_blocks(l, NIB_NVFP4));
    NIB_TRY(reciprocals ? layer_scalar(l, scale_name, &l->tensor_scale) : find_outer_scale(l));
    if (!l->tensor_scale && !l->row_scales)
        return layer_required_part(l, scale_name, &l->tensor_scale);
    l->scales_divide = reciprocals;
    return find_input_scale(l, reciprocals ? ".input_global_scale" : ".input_scale", NIB_NVFP4);
}

/* Scales per tensor, channel, group or block, and zero points to match. */
static nib_status describe_float_scales(layer *l) {
    const tensor *scales = l->scales;
    bool integers = l->encoding.format != NIB_FP8;
    NIB_TRY(tensor_expect_type(scales, DTYPES_FLOAT | (integers ? 0 : DTYPES_EXPONENT)));
    /* ModelOpt's blocks are [rows, 1, cols, 1]. */
    bool padded = !integers && scales->rank == 4 && scales->shape[1] == 1 && scales->shape[3] == 1;
    if (scales->rank > 2 && !padded)
        return TENSOR_ERROR(scales, "its shape has %d dimensions, not up to 2", scales->rank);
    int64_t rows = scales->rank > 0 ? scales->shape[0] : 1;
    int64_t cols = scales->rank > 1 ? scales->shape[1 + padded] : 1;
    l->group_index = integers ? layer_part(l, ".weight_g_idx") : NULL;
    NIB_TRY(find_outer_scale(l));
    /* Blocks of several rows end where they must. Groups are whole, unless Nibble wrote them: only
     * it has an outer scale beside them, or puts them under ModelOpt's name. */
    bool ragged = (!integers && rows != l->n) || l->tensor_scale || l->row_scales ||
                  l->model->config.method == METHOD_MODELOPT;
    l->grid.divides = !integers && l->model->config.scales_divide;
    NIB_TRY(layer_set_grid(l, rows, cols, ragged ? GROUPS_RAGGED : GROUPS_EITHER));
    NIB_TRY(find_input_scale(l, ".input_scale", integers ? NIB_INT8 : NIB_FP8));
    if (!integers)
        return NIB_OK;

    if (l->stated.flags & NIB_HAS_ZERO_POINTS)
        NIB_TRY(layer_required_part(l, ".weight_zero_point", &l->zeros));
    else
        l->zeros = layer_part(l, ".weight_zero_point");
    if (!l->zeros)
        return NIB_OK;
    l->encoding.flags |= NIB_HAS_ZERO_POINTS;
    if (tensor_is(l->zeros, DTYPE_I8 | DTYPE_I16))
        return tensor_expect_shape(l->zeros, scales->rank, scales->shape);
    l->zero_order = ZEROS_PACKED_BY_COLUMN;
    int64_t words = l->code_order == CODES_BY_TENS
                        ? ceil_div(l->n, 10)
                        : ceil_div(l->n * integer_bits(l->encoding.format), 32);
    if (!l->offset_binary) /* only packed codes have packed zero points */
        return tensor_expect_type(l->zeros, DTYPE_I8);
    return tensor_expect_matrix(l->zeros, DTYPE_I32, words, cols);
}

/* Sets l->scales, and the convention that its name implies. */
static nib_status find_scales(layer *l) {
    l->scales = layer_part(l, ".weight_scale_inv");
    if (!l->scales)
        l->scales = layer_part(l, ".scale");
    if (l->scales) {
        l->convention = l->model->config.scales_divide ? "fp8" : deepseek;
        return NIB_OK;
    }
    quant_method method = l->model->config.method;
    bool divides = l->model->config.scales_divide,
         blocks = method == METHOD_FP8 && l->stated.group > 0;
    l->scales = divides ? NULL : layer_part(l, ".weight_scale");
    if (!l->scales)
        return layer_required_part(l, blocks || divides ? ".weight_scale_inv" : ".weight_scale",
                                   &l->scales);
    bool like_modelopt = l->scales->rank == 0 || tensor_is(l->codes, DTYPE_U8 | DTYPE_F4);
    if (method == METHOD_MODELOPT || (method == METHOD_UNSTATED && like_modelopt))
        l->convention = "modelopt";
    else
        l->convention = method == METHOD_FP8     ? "fp8"
                        : method == METHOD_QUARK ? "quark"
                                                 : compressed_tensors;
    return NIB_OK;
}

nib_status describe_weight(layer *l) {
    const tensor *codes = l->codes;
    NIB_TRY(check_is_matrix(codes));
    if (tensor_is(codes, DTYPES_FLOAT))
        return describe_plain(l);
    NIB_TRY(find_encoding(l));
    nib_format stated = l->stated.format;
    if (l->exact && !stored_format_of(stated) && !float_dtype(stated))
        return describe_gguf_rows(l);
    if (!tensor_is(codes, DTYPE_E4M3 | DTYPE_U8 | DTYPE_I8 | DTYPE_F4))
        return UNSUPPORTED("weights of type %s are not supported", codes->type->name);
    NIB_TRY(find_scales(l));
    bool exponents = tensor_is(l->scales, DTYPES_EXPONENT);
    /* Only DeepSeek calls its pairs of FP4 elements I8. */
    if (tensor_is(codes, DTYPE_U8 | DTYPE_F4) ||
        (tensor_is(codes, DTYPE_I8) && exponents && l->convention == deepseek))
        return describe_fp4(l, false);

    NIB_TRY(layer_set_shape(l, codes->shape[0], codes->shape[1]));
    /* DeepSeek has exponents for blocks of many rows too. */
    bool per_row = l->scales->shape[0] == l->n && l->scales->shape[1] * MX_BLOCK == l->k;
    if (tensor_is(codes, DTYPE_E4M3) && exponents && (per_row || l->convention != deepseek) &&
        !l->model->config.scales_divide) {
        NIB_TRY(describe_blocks(l, NIB_MXFP8));
        return find_outer_scale(l);
    }
    l->encoding.format = tensor_is(codes, DTYPE_I8) ? NIB_INT8 : NIB_FP8;
    if (tensor_is(codes, DTYPE_I8) && l->scheme->one_to_a_byte && integer_bits(stated) &&
        stated != NIB_INT8) {
        l->encoding.format = stated;
        l->code_order = CODES_IN_BYTES;
    }
    return describe_float_scales(l);
}

static nib_status describe_packed_integers(layer *l) {
    const tensor *shape;
    NIB_TRY(layer_required_part(l, ".weight_shape", &shape));
    NIB_TRY(tensor_expect_type(shape, DTYPE_I32 | DTYPE_I64));
    NIB_TRY(tensor_expect_shape(shape, 1, (const int64_t[]){2}));
    NIB_TRY(layer_set_shape(l, tensor_integer(shape, 0), tensor_integer(shape, 1)));

    int64_t bits = integer_bits(l->stated.format);
    int64_t words = l->codes->shape[1];
    if (!bits) {
        bits = max_i64(1, min_i64(8, words * 32 / l->k));
        if (bits > 2 && ceil_div(l->k * (bits == 8 ? 4 : bits - 1), 32) == words)
            return TENSOR_ERROR(l->codes,
                                "its shape fits several widths, and no config says which");
    }
    if (bits == 3 && words != ceil_div(l->k * 3, 32) && words == ceil_div(l->k, 10))
        l->code_order = CODES_BY_TENS;
    else
        words = ceil_div(l->k * bits, 32);
    NIB_TRY(tensor_expect_matrix(l->codes, DTYPE_I32, l->n, words));
    l->encoding.format = integer_format(bits);
    if (l->encoding.format == NIB_FORMAT_NONE)
        return UNSUPPORTED("%" PRId64 "-bit integers are not supported", bits);
    l->offset_binary = true;
    return describe_float_scales(l);
}

nib_status describe_packed_weight(layer *l) {
    l->convention = compressed_tensors;
    NIB_TRY(check_is_matrix(l->codes));
    NIB_TRY(tensor_expect_type(l->codes, DTYPE_U8 | DTYPE_I32));
    NIB_TRY(layer_required_part(l, ".weight_scale", &l->scales));
    NIB_TRY(find_encoding(l));
    return tensor_is(l->codes, DTYPE_U8) ? describe_fp4(l, true) : describe_packed_integers(l);
}

/* Blocks are [experts, N, K / 32, 16], and scales [experts, N, K / 32]. */
nib_status describe_gpt_oss(layer *l) {
    const tensor *blocks = l->codes;
    bool original = !strcmp(blocks->name + strlen(l->name), "_weight.blocks");
    l->convention = "gpt-oss";
    l->encoding.format = NIB_MXFP4;
    if (stem_length(l->name, ".gate_up_proj") || stem_length(l->name, ".mlp1"))
        l->halves = NIB_HALVES_INTERLEAVED;
    NIB_TRY(tensor_expect_type(blocks, DTYPE_U8));
    NIB_TRY(tensor_expect_shape(
        blocks, 4,
        (const int64_t[]){blocks->shape[0], blocks->shape[1], blocks->shape[2], MX_BLOCK / 2}));
    NIB_TRY(layer_set_shape(l, blocks->shape[1], blocks->shape[2] * MX_BLOCK));
    if (blocks->shape[0] < 1 || blocks->shape[0] > MAX_EXPERTS)
        return TENSOR_ERROR(blocks, "it has %" PRId64 " experts, not 1 to %d", blocks->shape[0],
                            MAX_EXPERTS);
    l->experts = (int32_t)blocks->shape[0];
    NIB_TRY(layer_required_part(l, original ? "_weight.scales" : "_scales", &l->scales));
    NIB_TRY(tensor_expect_type(l->scales, DTYPES_EXPONENT));
    NIB_TRY(tensor_expect_shape(l->scales, 3, blocks->shape));
    l->bias = layer_part(l, "_bias");
    return l->bias ? tensor_expect_matrix(l->bias, DTYPES_FLOAT, l->experts, l->n) : NIB_OK;
}
