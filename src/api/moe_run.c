/* One run of a mixture-of-experts layer: its checks, its workspace and the order of its steps. */
#include "api/handles.h"

static const char owner[] = "args->";

/* Arrays and rows start on a cache line, if the workspace does. */
enum { LINE_BYTES = 128, MAX_LOGITS = 1 << 16 };

/* Byte offsets. `rows` holds the gathered input and later the results. */
typedef struct moe_workspace {
    int64_t offsets, positions, chosen_ids, chosen_weights, rows, activated, operations[2], bytes;
} moe_workspace;

static int64_t padded_row(nib_format type, int64_t cols) {
    return round_up(cols * format_get(type)->bits / 8, LINE_BYTES);
}

/* Room for gathered rows in gate_up's own format: the elements, the block scales and a row scale.
 */
static nib_matrix quantized_rows(const nib_weights_desc *gate_up, int64_t slots) {
    nib_matrix x = matrix_compact(&gate_up->acts, NIB_SCALES_ROW_MAJOR, slots, gate_up->k);
    x.data_stride = round_up(x.data_stride, LINE_BYTES);
    x.scale_stride = round_up(x.scale_stride, sizeof(float));
    return x;
}

/* In whichever form X comes. */
static int64_t gathered_bytes(const nib_op *gate_up, int64_t slots) {
    nib_matrix x = quantized_rows(&gate_up->weights->desc, slots);
    int64_t row = max_i64(padded_row(NIB_BF16, x.cols), x.data_stride + x.scale_stride + 4);
    return round_up(max_i64(slots * row, (int64_t)op_prepared_size(gate_up, slots)), LINE_BYTES);
}

static moe_workspace workspace_of(const nib_moe *moe, int64_t tokens) {
    const nib_weights_desc *down = &moe->down->weights->desc;
    int64_t slots = tokens * moe->desc.top_k, slot_words = round_up(4 * slots, LINE_BYTES);
    moe_workspace w = {0};
    if (!tokens || !down->n)
        return w;
    w.positions = round_up(4 * (down->experts + 1), LINE_BYTES);
    w.chosen_ids = w.positions + slot_words;
    w.chosen_weights = w.chosen_ids + slot_words;
    w.rows = w.chosen_weights + slot_words;
    w.activated = w.rows + max_i64(gathered_bytes(moe->gate_up, slots),
                                   slots * padded_row(moe->options.out_type, down->n));
    w.operations[0] = w.activated + slots * padded_row(moe->gate_up->options.out_type, down->k);
    w.operations[1] =
        w.operations[0] + round_up(op_workspace_size(moe->gate_up, slots), LINE_BYTES);
    w.bytes = w.operations[1] + op_workspace_size(moe->down, slots);
    return w;
}

nib_status nib_moe_workspace_size(const nib_moe *moe, int64_t tokens, size_t *bytes) {
    NIB_TRY(moe_check_tokens(moe, tokens));
    REQUIRE(bytes);
    *bytes = workspace_of(moe, tokens).bytes;
    return NIB_OK;
}

static nib_status check_unweighted(const nib_moe *moe) {
    if (!moe->desc.weights_on_input)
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
    return check_integer("logits->", "cols", logits->cols, moe->desc.top_k, MAX_LOGITS);
}

static nib_status check_routing(const nib_moe_args *args) {
    if (!args->ids == !args->logits)
        return BAD_ARGUMENT("args->ids and args->logits are both %s; give exactly one",
                            args->ids ? "given" : "NULL");
    NIB_TRY(check_aligned(owner, "ids", args->ids, args->ids_int64 ? 8 : 4));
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

static nib_matrix padded_matrix(nib_format type, int64_t rows, int64_t cols, void *data,
                                const float *tensor_scale) {
    return (nib_matrix){
        .size = sizeof(nib_matrix),
        .encoding = {type},
        .rows = rows,
        .cols = cols,
        .data = data,
        .data_stride = padded_row(type, cols),
        .tensor_scales = tensor_scale,
    };
}

static nib_matrix gathered_matrix(const nib_op *gate_up, const nib_matrix *x, int64_t slots,
                                  char *memory) {
    if (format_is_float(x->encoding.format))
        return padded_matrix(x->encoding.format, slots, x->cols, memory, x->tensor_scales);
    nib_matrix rows = quantized_rows(&gate_up->weights->desc, slots);
    char *scales = memory + slots * rows.data_stride;
    rows.data = memory;
    rows.scales = x->scales ? scales : NULL;
    rows.row_scales = x->row_scales ? (float *)(scales + slots * rows.scale_stride) : NULL;
    rows.tensor_scales = x->tensor_scales;
    return rows;
}

/* With no `x`, it reads the gathered rows as its prepared form. */
static nib_status multiply(const nib_op *op, const moe_job *job, void *workspace,
                           routing_state routing, const nib_matrix *x, const void *bias,
                           const nib_matrix *y) {
    const nib_moe_args *args = job->args;
    nib_run_args run = {
        .size = sizeof run,
        .m = job->slots,
        .x = x,
        .prepared = x ? NULL : job->gathered[0].data,
        .y = y->data,
        .y_stride = y->data_stride,
        .bias = bias,
        .bias_type = args->bias_type,
        .routing = job->offsets,
        .expected_m = args->expected_m,
        .workspace = workspace,
        .workspace_bytes = op_workspace_size(op, job->slots),
        .stream = args->stream,
    };
    return op_run(op, &run, routing);
}

/* No step touches rows before the one ahead of it has ended, so they can share their memory. */
static nib_status run_steps(const nib_moe *moe, const nib_moe_args *args, const moe_workspace *w) {
    const nib_weights *down = moe->down->weights;
    int64_t slots = args->tokens * moe->desc.top_k;
    char *base = args->workspace;
    moe_job job = {
        .desc = &moe->desc,
        .options = &moe->options,
        .args = args,
        .experts = down->desc.experts,
        .chosen_ids = (int32_t *)(base + w->chosen_ids),
        .chosen_weights = (float *)(base + w->chosen_weights),
        .offsets = (int32_t *)(base + w->offsets),
        .positions = (int32_t *)(base + w->positions),
        .tokens = args->tokens,
        .slots = slots,
        .results = padded_matrix(moe->options.out_type, slots, down->desc.n, base + w->rows, NULL),
        .ops = {moe->gate_up->impl, moe->down->impl},
        .op_workspaces = {base + w->operations[0], base + w->operations[1]},
        .expected_m = rows_expected(slots, args->expected_m),
    };
    nib_matrix gathered;
    if (args->x) {
        gathered = gathered_matrix(moe->gate_up, args->x, slots, base + w->rows);
        matrix_row_arrays(args->x, job.input);
        matrix_row_arrays(&gathered, job.gathered);
    } else {
        down->backend->prepared_arrays(job.ops[0], slots, job.tokens, args->prepared, job.input);
        down->backend->prepared_arrays(job.ops[0], slots, slots, base + w->rows, job.gathered);
    }
    nib_matrix activated = padded_matrix(moe->gate_up->options.out_type, slots, down->desc.k,
                                         base + w->activated, args->down_tensor_scale);
    moe_extras also = {0};
    NIB_TRY(down->backend->moe_dispatch(moe->steps, &job, &also));
    NIB_TRY(multiply(
        moe->gate_up, &job, job.op_workspaces[0], also.routed ? ROUTING_JUST_DONE : ROUTING_TO_DO,
        args->x && !also.quantized ? &gathered : NULL, args->gate_up_bias, &activated));
    NIB_TRY(multiply(moe->down, &job, job.op_workspaces[1],
                     also.routed ? ROUTING_DONE_A_RUN_AGO : ROUTING_TO_DO, &activated,
                     args->down_bias, &job.results));
    return down->backend->moe_sum(moe->steps, &job);
}

nib_status nib_moe_run(const nib_moe *moe, const nib_moe_args *args) {
    REQUIRE(moe);
    nib_moe_args run;
    nib_matrix x, logits;
    NIB_TRY(struct_read("args", args, SIZE_THROUGH(nib_moe_args, stream), &run, sizeof run));
    NIB_TRY(tokens_intake(moe, &run, &x));
    moe_workspace workspace = workspace_of(moe, run.tokens);
    if (!workspace.bytes)
        return NIB_OK; /* Y is empty */

    NIB_TRY(check_routing(&run));
    if (run.logits) {
        NIB_TRY(logits_intake(moe, &run, &logits));
        run.logits = &logits;
    }
    NIB_TRY(complete_y(moe->down, run.tokens, run.y, &run.y_stride));
    NIB_TRY(complete_bias("gate_up_bias", run.gate_up_bias, &run.bias_type));
    NIB_TRY(complete_bias("down_bias", run.down_bias, &run.bias_type));
    NIB_TRY(check_down_scale(&moe->down->weights->desc.acts, run.down_tensor_scale));
    NIB_TRY(check_buffer("args->workspace", run.workspace, "args->workspace_bytes",
                         run.workspace_bytes, "nib_moe_workspace_size", workspace.bytes));
    return run_steps(moe, &run, &workspace);
}
