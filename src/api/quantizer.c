/* Quantisers. */
#include "api/handles.h"

#include <stdlib.h>

struct nib_quantizer {
    nib_quantizer_desc desc;
    nib_op *consumer;
    void *impl;
};

static nib_status quantizer_desc_intake(const nib_quantizer_desc *given, nib_quantizer_desc *desc) {
    NIB_TRY(
        struct_read("desc", given, SIZE_THROUGH(nib_quantizer_desc, consumer), desc, sizeof *desc));
    NIB_TRY(check_enum("desc->", "target", NAME_TARGET, desc->target));
    NIB_TRY(check_enum("desc->", "rounding", NAME_ROUNDING, desc->rounding));
    NIB_TRY(check_enum("desc->", "activation", NAME_ACTIVATION, desc->activation));
    NIB_TRY(check_enum("desc->", "halves", NAME_HALVES, desc->halves));
    NIB_TRY(check_gating(desc->activation, desc->halves));
    NIB_TRY(encoding_complete("desc->to.", &desc->to));
    NIB_TRY(check_target_has_kernels(desc->target));
    if (desc->to.flags)
        return FAIL(NIB_ERROR_UNSUPPORTED,
                    "desc->to.flags is %#x; it must be 0, as the quantisers make neither zero "
                    "points nor a column order",
                    desc->to.flags);
    if (desc->target != NIB_CPU || desc->to.format == NIB_F32)
        NIB_TRY(check_activation_encoding("desc->to", &desc->to));
    if (!desc->consumer)
        return NIB_OK;
    const nib_weights_desc *problem = &desc->consumer->weights->desc;
    if (problem->target != desc->target)
        return BAD_ARGUMENT("desc->target is %s; it must be the consumer's, %s",
                            nib_target_name(desc->target), nib_target_name(problem->target));
    return check_same_encoding("desc->to, for this consumer,", &desc->to, &problem->acts);
}

nib_status nib_quantizer_create(const nib_quantizer_desc *desc, nib_quantizer **quantizer) {
    REQUIRE(quantizer);
    *quantizer = NULL;
    nib_quantizer_desc settings;
    NIB_TRY(quantizer_desc_intake(desc, &settings));

    nib_quantizer *created = calloc(1, sizeof *created);
    if (!created)
        return FAIL(NIB_ERROR_MEMORY, "out of memory for a quantiser");
    nib_op *consumer = (nib_op *)settings.consumer;
    created->desc = settings;
    created->consumer = consumer;
    nib_status status =
        backend_of(settings.target)
            ->quantizer_create(&created->desc, consumer ? consumer->impl : NULL, &created->impl);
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
    if (!quantizer)
        return;
    backend_of(quantizer->desc.target)->quantizer_destroy(quantizer->impl);
    if (quantizer->consumer)
        op_release(quantizer->consumer);
    free(quantizer);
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

nib_status nib_quantize(const nib_quantizer *quantizer, const nib_matrix *x, const nib_matrix *to,
                        void *stream) {
    nib_matrix source, result;
    NIB_TRY(source_intake(quantizer, x, &source));
    if (source.tensor_scales)
        return BAD_ARGUMENT("x->tensor_scales is given; it must be NULL, because nib_quantize "
                            "reads to->tensor_scales");
    const nib_quantizer_desc *desc = &quantizer->desc;
    NIB_TRY(matrix_intake(MATRIX_NAME("to"), desc->target, to, &result));
    NIB_TRY(check_same_encoding("to", &result.encoding, &desc->to));
    NIB_TRY(check_matrix_shape(MATRIX_NAME("to"), &result, source.rows,
                               desc->halves ? source.cols / 2 : source.cols));
    if (!result.rows || !result.cols)
        return NIB_OK;
    if (desc->target != NIB_CPU)
        NIB_TRY(check_integer("to->", "slices", result.slices, 1, 1));
    NIB_TRY(check_outer_scale(&result));
    NIB_TRY(check_vector_access(MATRIX_NAME("to"), desc->target, &result));
    return backend_of(desc->target)->quantize(quantizer->impl, &source, &result, stream);
}

nib_status nib_quantize_prepared(const nib_quantizer *quantizer, const nib_matrix *x, int64_t m,
                                 void *prepared, size_t bytes, void *stream) {
    nib_matrix source;
    NIB_TRY(source_intake(quantizer, x, &source));
    const nib_op *op = quantizer->consumer;
    if (!op)
        return BAD_ARGUMENT("quantizer has no consumer; the prepared form needs desc->consumer");
    NIB_TRY(op_check_m(op, m));

    /* An indexed run reads one row for every top_k of its own. */
    const nib_weights_desc *problem = &op->weights->desc;
    int64_t most = output_rows(problem, op->options.layout, m);
    int64_t least = op->options.layout == NIB_INDEXED ? min_i64(most, 1) : most;
    int64_t cols = quantizer->desc.halves ? 2 * problem->k : problem->k;
    NIB_TRY(check_integer("x->", "rows", source.rows, least, most));
    NIB_TRY(check_integer("x->", "cols", source.cols, cols, cols));
    if (!m || !op->impl)
        return NIB_OK;
    NIB_TRY(check_buffer("prepared", prepared, "bytes", bytes, "nib_prepared_size",
                         op_prepared_size(op, m)));
    return op->weights->backend->quantize_prepared(quantizer->impl, &source, m, prepared, stream);
}
