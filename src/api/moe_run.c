/* Checks of one run of a mixture-of-experts layer. */
#include "api/handles.h"
#include "backend/moe.h"

static const char owner[] = "args->";

enum { MAX_LOGITS = 1 << 16 };

/* 0 if Y is empty. */
static size_t workspace_size(const nib_moe *moe, int64_t tokens) {
    return tokens && moe->down->impl ? moe_workspace_size(&moe->layer, tokens) : 0;
}

nib_status nib_moe_workspace_size(const nib_moe *moe, int64_t tokens, size_t *bytes) {
    DEFAULT_FLOAT_MODE();
    NIB_TRY(moe_check_tokens(moe, tokens));
    REQUIRE(bytes);
    *bytes = workspace_size(moe, tokens);
    return NIB_OK;
}

static nib_status check_unweighted(const nib_moe *moe) {
    if (!moe->layer.desc.weights_on_input)
        return NIB_OK;
    return BAD_ARGUMENT("the layer has weights_on_input, so its input must be x in bf16 or f16");
}

static nib_status check_input_form(const nib_moe *moe, const nib_matrix *x) {
    const nib_encoding *acts = &moe->gate_up->weights->desc.acts;
    if (x->encoding.format == acts->format && !format_is_float(acts->format)) {
        NIB_TRY(check_unweighted(moe));
        NIB_TRY(check_integer("x->", "scale_layout", x->scale_layout, 0, 0));
        return check_same_encoding("x", &x->encoding, acts);
    }
    if (x->encoding.format == NIB_F32 && moe->layer.options.takes_f32)
        return check_unquantized_scales(x, acts);
    if (x->encoding.format != NIB_BF16 && x->encoding.format != NIB_F16)
        return BAD_ARGUMENT("x is %s; a layer's input must be bf16 or f16, or in gate_up's "
                            "activation format, %s",
                            nib_format_name(x->encoding.format), nib_format_name(acts->format));
    if (format_is_float(acts->format))
        NIB_TRY(check_same_encoding("x", &x->encoding, acts));
    return check_unquantized_scales(x, acts);
}

/* Leaves the number of tokens in `args`, whichever form they have. */
static nib_status tokens_intake(const nib_moe *moe, nib_moe_args *args, nib_matrix *x) {
    const nib_weights_desc *desc = &moe->gate_up->weights->desc;
    if (args->x && (args->prepared || args->tokens))
        return BAD_ARGUMENT("args->x is given; args->prepared and args->tokens must then be 0");
    if (!args->x && !args->tokens)
        return NIB_OK;
    if (!args->x) {
        NIB_TRY(check_unweighted(moe));
        NIB_TRY(check_given(owner, "prepared", args->prepared));
        NIB_TRY(check_aligned(owner, "prepared", args->prepared, VECTOR_ALIGNMENT));
        return moe_check_tokens(moe, args->tokens);
    }
    NIB_TRY(matrix_intake(MATRIX_NAME("x"), desc->target, args->x, x));
    NIB_TRY(check_input_form(moe, x));
    NIB_TRY(check_integer("x->", "cols", x->cols, desc->k, desc->k));
    NIB_TRY(check_integer("x->", "slices", x->slices, 1, 1));
    args->x = x;
    args->tokens = x->rows;
    return moe_check_tokens(moe, x->rows);
}

static nib_status logits_intake(const nib_moe *moe, const nib_moe_args *args, nib_matrix *logits) {
    if (args->router_weights)
        return BAD_ARGUMENT("args->router_weights is given; with args->logits it must be NULL");
    NIB_TRY(matrix_intake(MATRIX_NAME("logits"), moe->down->weights->desc.target, args->logits,
                          logits));
    NIB_TRY(check_float_type("logits->", "encoding.format", logits->encoding.format));
    if (logits->row_scales || logits->tensor_scales)
        return BAD_ARGUMENT("logits->%s is given; it must be NULL",
                            logits->row_scales ? "row_scales" : "tensor_scales");
    NIB_TRY(check_integer("logits->", "rows", logits->rows, args->tokens, args->tokens));
    return check_integer("logits->", "cols", logits->cols, moe->layer.desc.top_k, MAX_LOGITS);
}

static nib_status complete_routing(const nib_moe *moe, nib_moe_args *args) {
    if (!args->ids == !args->logits)
        return BAD_ARGUMENT("args->ids and args->logits are both %s; give exactly one",
                            args->ids ? "given" : "NULL");
    NIB_TRY(check_aligned(owner, "ids", args->ids, args->ids_int64 ? 8 : 4));
    NIB_TRY(complete_ids_stride(moe->down->weights->desc.target, "ids_stride", args->tokens,
                                moe->layer.desc.top_k, args->ids_int64, &args->ids_stride));
    NIB_TRY(check_aligned(owner, "router_weights", args->router_weights, sizeof(float)));
    NIB_TRY(check_integer(owner, "expected_m", args->expected_m, 0, MAX_EXTENT));
    return check_expert_map(args->expert_map, args->expert_map_size);
}

static nib_status check_down_scale(const nib_encoding *acts, const float *scale) {
    if (scale && !encoding_needs_outer_scale(acts))
        return BAD_ARGUMENT("args->down_tensor_scale is given, but %s with group %d has no outer "
                            "scale to quantise against; it must be NULL",
                            nib_format_name(acts->format), acts->group);
    return check_aligned(owner, "down_tensor_scale", scale, sizeof *scale);
}

/* The tokens have been gathered before the sum writes Y. */
static nib_status check_memory(const nib_moe *moe, const nib_moe_args *args,
                               size_t workspace_bytes) {
    int64_t tokens = args->tokens, slots = tokens * moe->layer.desc.top_k,
            row = y_row_bytes(moe->down);
    memory_use use;
    use.count = 0;
    use_rows(&use, RESULT, "args->y", args->y, row, args->y_stride, tokens);
    use_bytes(&use, WRITTEN, "args->workspace", args->workspace, workspace_bytes);
    if (args->x)
        use_matrix(&use, READ_FIRST, "x->", args->x);
    else
        use_bytes(&use, READ_FIRST, "args->prepared", args->prepared,
                  op_prepared_size(moe->gate_up, slots));
    if (args->logits)
        use_matrix(&use, READ_FIRST, "logits->", args->logits);
    use_weights(&use, "gate_up's packed weights", moe->gate_up->weights);
    use_weights(&use, "down's packed weights", moe->down->weights);
    use_rows(&use, READ_IN_PLACE, "args->residual", args->residual, row, args->residual_stride,
             tokens);
    use_rows(&use, READ, "args->ids", args->ids, moe->layer.desc.top_k * (args->ids_int64 ? 8 : 4),
             args->ids_stride, tokens);
    use_bytes(&use, READ, "args->router_weights", args->router_weights, 4 * slots);
    use_bytes(&use, READ, "args->expert_map", args->expert_map, 4 * (size_t)args->expert_map_size);
    use_bytes(&use, READ, "args->gate_up_bias", args->gate_up_bias,
              bias_bytes(moe->gate_up, args->bias_type));
    use_bytes(&use, READ, "args->down_bias", args->down_bias,
              bias_bytes(moe->down, args->bias_type));
    use_bytes(&use, READ, "args->down_tensor_scale", args->down_tensor_scale, 4);
    return check_overlaps(&use);
}

nib_status nib_moe_run(const nib_moe *moe, const nib_moe_args *args) {
    DEFAULT_FLOAT_MODE();
    REQUIRE(moe);
    nib_moe_args run;
    nib_matrix x, logits;
    NIB_TRY(struct_read("args", args, SIZE_THROUGH(nib_moe_args, stream), &run, sizeof run));
    NIB_TRY(tokens_intake(moe, &run, &x));
    size_t workspace_bytes = workspace_size(moe, run.tokens);
    if (!workspace_bytes)
        return NIB_OK;

    NIB_TRY(complete_routing(moe, &run));
    NIB_TRY(check_threads("args->threads->", run.threads));
    if (run.logits) {
        NIB_TRY(logits_intake(moe, &run, &logits));
        run.logits = &logits;
    }
    NIB_TRY(check_given(owner, "y", run.y));
    NIB_TRY(complete_like_y(moe->down, run.tokens, "y", run.y, "y_stride", &run.y_stride));
    NIB_TRY(complete_like_y(moe->down, run.tokens, "residual", run.residual, "residual_stride",
                            &run.residual_stride));
    NIB_TRY(complete_bias("gate_up_bias", run.gate_up_bias, &run.bias_type));
    NIB_TRY(complete_bias("down_bias", run.down_bias, &run.bias_type));
    NIB_TRY(check_down_scale(&moe->down->weights->desc.acts, run.down_tensor_scale));
    NIB_TRY(check_buffer("args->workspace", run.workspace, "args->workspace_bytes",
                         run.workspace_bytes, "nib_moe_workspace_size", workspace_bytes));
    NIB_TRY(check_memory(moe, &run, workspace_bytes));
    run.expected_m = rows_expected(run.tokens * moe->layer.desc.top_k, run.expected_m);
    return moe->layer.backend->moe_run(&moe->layer, &run);
}
