/* Quantisers. */
#include "api/handles.h"
#include "format/mmq.h"

#include <stdlib.h>

static nib_format format_of_mmq(nib_mmq mmq) { return mmq == NIB_MMQ_MXFP4 ? NIB_MXFP4 : NIB_Q8_1; }

static nib_status complete_image(nib_quantizer_desc *desc) {
    int32_t rotation = desc->rotation;
    if (rotation && rotation != 16 && rotation != 32 && rotation != 64 && rotation != 128)
        return BAD_ARGUMENT("desc->rotation is %d; it must be 0, 16, 32, 64 or 128", rotation);
    NIB_TRY(check_enum("desc->", "mmq", NAME_MMQ, desc->mmq));
    if ((desc->consumer != NULL) + (desc->layer != NULL) + (desc->mmq != NIB_MMQ_NONE) > 1)
        return BAD_ARGUMENT("desc has more than one of consumer, layer and mmq; give at most one");
    if (desc->layer)
        desc->consumer = desc->layer->gate_up;
    if (desc->layer && desc->layer->layer.desc.weights_on_input)
        return UNSUPPORTED("desc->layer has weights_on_input, so it takes only "
                           "bf16 or f16 rows, and no prepared form");
    if (!desc->mmq)
        return NIB_OK;
    desc->rounding = NIB_ROUND_NEAREST;
    if (desc->to.format == format_of_mmq(desc->mmq))
        return NIB_OK;
    return BAD_ARGUMENT("desc->to is %s; for mmq %s it must be %s",
                        nib_format_name(desc->to.format), enum_name(NAME_MMQ, desc->mmq),
                        nib_format_name(format_of_mmq(desc->mmq)));
}

static nib_status check_scale_search(const nib_quantizer_desc *desc) {
    if (!desc->scale_search)
        return NIB_OK;
    if (desc->target != NIB_CPU || desc->consumer || desc->mmq)
        return UNSUPPORTED(
            "desc->scale_search is for weights: it needs target cpu, and no consumer, "
            "layer or mmq");
    if (format_is_gguf(desc->to.format) || !desc->to.group)
        return BAD_ARGUMENT("desc->scale_search is set, but %s has no block scales to search for",
                            nib_format_name(desc->to.format));
    return NIB_OK;
}

static nib_status quantizer_desc_intake(const nib_quantizer_desc *given, nib_quantizer_desc *desc) {
    NIB_TRY(struct_read("desc", given, SIZE_THROUGH(nib_quantizer_desc, mmq), desc, sizeof *desc));
    NIB_TRY(check_enum("desc->", "target", NAME_TARGET, desc->target));
    NIB_TRY(check_enum("desc->", "rounding", NAME_ROUNDING, desc->rounding));
    NIB_TRY(check_enum("desc->", "halves", NAME_HALVES, desc->halves));
    NIB_TRY(check_activation("desc->", desc->activation, desc->activation_alpha,
                             desc->activation_limit, desc->halves));
    NIB_TRY(encoding_complete("desc->to.", &desc->to));
    if (desc->to.flags)
        return UNSUPPORTED(
            "desc->to.flags is %#x; it must be 0, as the quantisers make neither zero "
            "points nor a column order",
            desc->to.flags);
    if (desc->target != NIB_CPU || desc->to.format == NIB_F32 || format_is_gguf(desc->to.format))
        NIB_TRY(check_activation_encoding("desc->to", &desc->to));
    NIB_TRY(complete_image(desc));
    NIB_TRY(check_scale_search(desc));
    if (!desc->consumer)
        return NIB_OK;
    const nib_weights_desc *problem = &desc->consumer->weights->desc;
    if (problem->target != desc->target)
        return BAD_ARGUMENT("desc->target is %s; it must be the consumer's, %s",
                            nib_target_name(desc->target), nib_target_name(problem->target));
    return check_same_encoding("desc->to, for this consumer,", &desc->to, &problem->acts);
}

nib_status nib_quantizer_create(const nib_quantizer_desc *desc, nib_quantizer **quantizer) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(quantizer);
    *quantizer = NULL;
    nib_quantizer_desc settings;
    NIB_TRY(quantizer_desc_intake(desc, &settings));

    nib_quantizer *created = calloc(1, sizeof *created);
    CHECK_ALLOCATED(created);
    nib_op *consumer = (nib_op *)settings.consumer;
    created->references = 1;
    created->desc = settings;
    created->desc.layer = NULL;
    created->layer_top_k = settings.layer ? settings.layer->layer.desc.top_k : 0;
    nib_status status = QUIETLY(
        backend_of(settings.target)
            ->quantizer_create(&created->desc, consumer ? consumer->impl : NULL, &created->impl));
    if (status != NIB_OK) {
        free(created);
        return status;
    }
    if (consumer)
        consumer->references++;
    *quantizer = created;
    return NIB_OK;
}

void nib_quantizer_destroy(nib_quantizer *quantizer) {
    if (!quantizer || atomic_fetch_sub(&quantizer->references, 1) > 1)
        return;
    free(quantizer->impl);
    if (quantizer->desc.consumer)
        op_release((nib_op *)quantizer->desc.consumer);
    free(quantizer);
}

nib_status check_image_cols(const nib_quantizer_desc *desc, const char *name, int64_t cols) {
    if (desc->rotation && cols % desc->rotation)
        return BAD_ARGUMENT("%s is %" PRId64 "; it must be a multiple of the rotation, %d", name,
                            cols, desc->rotation);
    return check_whole_blocks("", name, cols, desc->to.format);
}

static int64_t result_cols(const nib_quantizer *quantizer, const nib_matrix *x) {
    return quantizer->desc.halves ? x->cols / 2 : x->cols;
}

static nib_status source_intake(const nib_quantizer *quantizer, const nib_matrix *given,
                                nib_matrix *x) {
    REQUIRE(quantizer);
    const nib_quantizer_desc *desc = &quantizer->desc;
    NIB_TRY(matrix_intake(MATRIX_NAME("x"), desc->target, given, x));
    NIB_TRY(check_float_type("x->", "encoding.format", x->encoding.format));
    NIB_TRY(check_integer("x->", "slices", x->slices, 1, 1));
    if (desc->halves && x->cols % 2)
        return BAD_ARGUMENT("x->cols is %" PRId64 "; with halves it must be even", x->cols);
    NIB_TRY(check_image_cols(desc, desc->halves ? "x->cols / 2" : "x->cols",
                             result_cols(quantizer, x)));
    NIB_TRY(check_unquantized_scales(x, &desc->to));
    return check_vector_access(MATRIX_NAME("x"), desc->target, x);
}

static nib_status check_outer_scale(const nib_matrix *to) {
    int given = (to->tensor_scales != NULL) + (to->row_scales != NULL);
    const char *name = nib_format_name(to->encoding.format);
    if (given == encoding_needs_outer_scale(&to->encoding))
        return NIB_OK;
    if (!encoding_needs_outer_scale(&to->encoding))
        return BAD_ARGUMENT("to->%s is given, but %s with group %d is quantised with no outer "
                            "scale; it must be NULL",
                            to->row_scales ? "row_scales" : "tensor_scales", name,
                            to->encoding.group);
    return BAD_ARGUMENT("to->tensor_scales and to->row_scales are both %s; %s needs exactly one",
                        given ? "given" : "NULL", name);
}

nib_status standard_image_intake(const nib_quantizer *quantizer, const nib_matrix *given,
                                 int64_t rows, int64_t cols, nib_matrix *to) {
    const nib_quantizer_desc *desc = &quantizer->desc;
    if (desc->mmq)
        return BAD_ARGUMENT("quantizer has mmq %s, so it writes only that image",
                            enum_name(NAME_MMQ, desc->mmq));
    NIB_TRY(matrix_intake(MATRIX_NAME("to"), desc->target, given, to));
    NIB_TRY(check_same_encoding("to", &to->encoding, &desc->to));
    NIB_TRY(check_matrix_shape(MATRIX_NAME("to"), to, rows, cols));
    if (!rows || !cols)
        return NIB_OK;
    if (desc->target != NIB_CPU)
        NIB_TRY(check_integer("to->", "slices", to->slices, 1, 1));
    NIB_TRY(check_outer_scale(to));
    return check_vector_access(MATRIX_NAME("to"), desc->target, to);
}

nib_status nib_quantize(const nib_quantizer *quantizer, const nib_matrix *x, const nib_matrix *to,
                        void *stream) {
    DEFAULT_FLOAT_MODE();
    nib_matrix source, result;
    NIB_TRY(source_intake(quantizer, x, &source));
    if (source.tensor_scales)
        return BAD_ARGUMENT("x->tensor_scales is given; it must be NULL, because nib_quantize "
                            "reads to->tensor_scales");
    NIB_TRY(standard_image_intake(quantizer, to, source.rows, result_cols(quantizer, &source),
                                  &result));
    if (!result.rows || !result.cols)
        return NIB_OK;
    memory_use use;
    use.count = 0;
    use_matrix(&use, WRITTEN, "to->", &result);
    use_matrix(&use, READ, "x->", &source);
    NIB_TRY(check_overlaps(&use));
    image_job job = {&source, &result, .stream = stream};
    return backend_of(quantizer->desc.target)->quantize(quantizer->impl, &job);
}

nib_status prepared_image_intake(const nib_quantizer *quantizer, const char *rows_name,
                                 int64_t rows, int64_t *m) {
    const nib_op *op = quantizer->desc.consumer;
    if (quantizer->layer_top_k) {
        NIB_TRY(check_integer("", rows_name, rows, *m, *m));
        *m *= quantizer->layer_top_k;
        return op_check_m(op, *m);
    }
    NIB_TRY(op_check_m(op, *m));
    /* An indexed run reads one row for every top_k of its own. */
    int64_t most = output_rows(&op->weights->desc, op->options.layout, *m);
    int64_t least = op->options.layout == NIB_INDEXED ? min_i64(most, 1) : most;
    return check_integer("", rows_name, rows, least, most);
}

nib_status nib_quantize_prepared(const nib_quantizer *quantizer, const nib_matrix *x, int64_t m,
                                 void *prepared, size_t bytes, void *stream) {
    DEFAULT_FLOAT_MODE();
    nib_matrix source;
    NIB_TRY(source_intake(quantizer, x, &source));
    const nib_op *op = quantizer->desc.consumer;
    if (!op)
        return BAD_ARGUMENT("quantizer has no consumer; the prepared form needs desc->consumer or "
                            "desc->layer");
    NIB_TRY(prepared_image_intake(quantizer, "x->rows", source.rows, &m));
    int64_t cols = (quantizer->desc.halves ? 2 : 1) * op->weights->desc.k;
    NIB_TRY(check_integer("x->", "cols", source.cols, cols, cols));
    if (!m || !op->impl)
        return NIB_OK;
    size_t needed = op_prepared_size(op, m);
    NIB_TRY(
        check_buffer("prepared", prepared, "bytes", bytes, prepared_size_query(quantizer), needed));
    NIB_TRY(check_apart_from("x->", &source, "prepared", prepared, needed));
    image_job job = {&source, .image = prepared, .m = m, .stream = stream};
    return op->weights->backend->quantize(quantizer->impl, &job);
}

nib_status nib_moe_prepared_size(const nib_moe *moe, int64_t tokens, size_t *bytes) {
    NIB_TRY(moe_check_tokens(moe, tokens));
    return nib_prepared_size(moe->gate_up, tokens * moe->layer.desc.top_k, bytes);
}

nib_status nib_mmq_size(nib_mmq mmq, int64_t rows, int64_t cols, size_t *bytes) {
    NIB_TRY(check_integer("", "mmq", mmq, NIB_MMQ_MXFP4, NIB_MMQ_D2S6));
    NIB_TRY(check_integer("", "rows", rows, 0, MAX_EXTENT));
    NIB_TRY(check_integer("", "cols", cols, 0, MAX_K));
    NIB_TRY(check_whole_blocks("", "cols", cols, format_of_mmq(mmq)));
    NIB_TRY(check_area("rows x cols", rows, cols));
    REQUIRE(bytes);
    *bytes = mmq_bytes(mmq, rows, cols);
    return NIB_OK;
}

nib_status nib_quantize_mmq(const nib_quantizer *quantizer, const nib_matrix *x, int64_t banks,
                            void *image, size_t bytes, void *stream) {
    DEFAULT_FLOAT_MODE();
    nib_matrix source;
    NIB_TRY(source_intake(quantizer, x, &source));
    const nib_quantizer_desc *desc = &quantizer->desc;
    if (!desc->mmq)
        return BAD_ARGUMENT("quantizer has no mmq; ggml's images need desc->mmq");
    NIB_TRY(check_integer("", "banks", banks, 1, MAX_EXTENT));
    if (source.rows % banks)
        return BAD_ARGUMENT("banks is %" PRId64 "; it must divide the %" PRId64 " rows of x", banks,
                            source.rows);
    size_t needed;
    NIB_TRY(nib_mmq_size(desc->mmq, source.rows, result_cols(quantizer, &source), &needed));
    NIB_TRY(check_buffer("image", image, "bytes", bytes, "nib_mmq_size", needed));
    if (!needed)
        return NIB_OK;
    NIB_TRY(check_apart_from("x->", &source, "image", image, needed));
    image_job job = {&source, .image = image, .banks = banks, .stream = stream};
    return backend_of(desc->target)->quantize(quantizer->impl, &job);
}
