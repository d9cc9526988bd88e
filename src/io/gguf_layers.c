/* The layers of a GGUF model. A tensor is [N, K], or [experts, N, K], in whole blocks along K. */
#include "format/matrix.h"
#include "layer.h"

/* A bias or a scale of several experts has two dimensions too. */
bool gguf_holds_a_layer(const tensor *t) {
    if (t->count == 0 || t->rank == 0 || stem_length(t->name, ".bias") ||
        stem_length(t->name, ".scale") || stem_length(t->name, ".input_scale"))
        return false;
    return t->type->block || t->rank == 2 || (t->rank == 3 && strstr(t->name, "_exps"));
}

/* One float, or one for each expert. Some architectures give a float router a vector of this name,
 * which the model applies itself. */
static nib_status find_scale(layer *l, const char *suffix, const tensor **scale) {
    const tensor *t = layer_part(l, suffix);
    if (t && tensor_is(t, DTYPES_FLOAT) && (t->count == 1 || t->count == l->experts))
        *scale = t;
    else if (t && !tensor_is(l->codes, DTYPES_FLOAT))
        return UNSUPPORTED("%s is not one float for each expert", t->name);
    return NIB_OK;
}

nib_status describe_gguf(layer *l) {
    const tensor *codes = l->codes;
    int64_t k = codes->shape[codes->rank - 1];
    int64_t n = codes->rank > 1 ? codes->shape[codes->rank - 2] : 1, experts = codes->count / n / k;
    l->convention = "gguf";
    NIB_TRY(layer_set_shape(l, n, k));
    if (experts > MAX_EXPERTS)
        return UNSUPPORTED("it has %" PRId64 " experts, and the limit is %d", experts, MAX_EXPERTS);
    l->experts = (int32_t)experts;
    l->bias = layer_part(l, ".bias");
    if (!codes->type->bits)
        return UNSUPPORTED("its GGUF type is unknown");
    if (!codes->type->format)
        return UNSUPPORTED("weights of type %s are not supported", codes->type->name);
    l->encoding.format = codes->type->format;
    if (l->encoding.format == NIB_MXFP4 || l->encoding.format == NIB_NVFP4)
        l->code_order = CODES_GGUF_FP4;
    if (stem_length(l->name, ".ffn_gate_up_exps") && n % 2 == 0)
        l->halves = NIB_HALVES_SPLIT;
    if (l->bias && (!tensor_is(l->bias, DTYPES_FLOAT) || l->bias->count != experts * n))
        return UNSUPPORTED("%s is not one float for each output", l->bias->name);
    l->input_format = l->encoding.format == NIB_NVFP4 ? NIB_NVFP4 : NIB_FORMAT_NONE;
    NIB_TRY(find_scale(l, ".scale", &l->tensor_scale));
    return find_scale(l, ".input_scale", &l->input_scale);
}

/* Byte j of `from` holds elements j and j + `bytes`. */
static void make_nibbles_adjacent(const uint8_t *from, int bytes, uint8_t *to) {
    for (int j = 0; j < bytes; j += 2) {
        to[j / 2] = (uint8_t)((from[j] & 15) | from[j + 1] << 4);
        to[(bytes + j) / 2] = (uint8_t)(from[j] >> 4 | (from[j + 1] & 0xF0));
    }
}

void gguf_split_fp4(const layer *l, const uint8_t *blocks, uint8_t *codes, uint8_t *scales) {
    const dtype_info *type = l->codes->type;
    bool is_mx = type->format == NIB_MXFP4;
    int runs = is_mx ? 1 : 4, run_bytes = is_mx ? 16 : 8;
    for (int64_t left = l->n * l->k / type->block; left > 0; left--) {
        for (int i = 0; i < runs; i++, blocks++)
            *scales++ = is_mx ? *blocks : e4m3_from_ggml(*blocks);
        for (int i = 0; i < runs; i++, blocks += run_bytes, codes += run_bytes)
            make_nibbles_adjacent(blocks, run_bytes, codes);
    }
}
