/* Checks of a run's arguments. They read no array, take no lock and allocate nothing. */
#include "api/handles.h"

static const char owner[] = "args->";

nib_status check_expert_map(const int32_t *map, int32_t size) {
    NIB_TRY(check_aligned(owner, "expert_map", map, sizeof *map));
    return map ? check_integer(owner, "expert_map_size", size, 1, MAX_EXTENT) : NIB_OK;
}

int64_t y_row_bytes(const nib_op *op) {
    return output_cols(&op->weights->desc) * FORMATS[op->options.out_type].bits / 8;
}

int64_t bias_bytes(const nib_op *op, nib_format type) {
    return op->weights->desc.experts * op->weights->desc.n * FORMATS[type].bits / 8;
}

nib_status complete_like_y(const nib_op *op, int64_t rows, const char *field, const void *array,
                           const char *stride_field, int64_t *stride) {
    int bytes = format_get(op->options.out_type)->bits / 8;
    NIB_TRY(check_aligned(owner, field, array, bytes));
    NIB_TRY(complete_stride(owner, stride_field, rows, y_row_bytes(op), stride));
    return check_multiple(owner, stride_field, *stride, bytes);
}

nib_status complete_bias(const char *field, const void *bias, nib_format *type) {
    NIB_TRY(complete_type(owner, "bias_type", type, NIB_F32));
    return check_aligned(owner, field, bias, format_get(*type)->bits / 8);
}

static int64_t routing_rows(const nib_op *op, const nib_run_args *args) {
    return op->options.layout == NIB_INDEXED ? args->m / args->routing_cols : 1;
}

nib_status complete_ids_stride(nib_target target, const char *field, int64_t rows, int64_t cols,
                               bool is_int64, int64_t *stride) {
    int bytes = is_int64 ? 8 : 4;
    NIB_TRY(complete_stride(owner, field, rows, cols * bytes, stride));
    if (target != NIB_CPU && rows > 1 && *stride != cols * bytes)
        return UNSUPPORTED("args->%s is %" PRId64 "; on a GPU the ids must be adjacent", field,
                           *stride);
    return check_multiple(owner, field, *stride, bytes);
}

/* Routing with no rows of its own becomes one row. */
static nib_status complete_routing_rows(const nib_op *op, nib_run_args *args) {
    const nib_weights_desc *desc = &op->weights->desc;
    nib_layout layout = op->options.layout;
    if (layout != NIB_INDEXED && (args->routing_cols || args->routing_stride))
        return BAD_ARGUMENT("args->routing_cols or args->routing_stride is given; in the %s layout "
                            "both must be 0",
                            nib_layout_name(layout));
    NIB_TRY(check_integer(owner, "routing_cols", args->routing_cols, args->routing_stride != 0,
                          MAX_EXTENT));
    if (args->routing_cols && args->m % args->routing_cols)
        return BAD_ARGUMENT("args->m is %" PRId64
                            "; it must be a multiple of args->routing_cols, %" PRId64,
                            args->m, args->routing_cols);
    if (!args->routing_cols)
        args->routing_cols = layout == NIB_INDEXED ? max_i64(args->m, 1)
                                                   : desc->experts + (layout == NIB_CONTIGUOUS);
    return complete_ids_stride(desc->target, "routing_stride", routing_rows(op, args),
                               args->routing_cols, args->routing_int64, &args->routing_stride);
}

static nib_status complete_routing(nib_layout layout, nib_run_args *args) {
    NIB_TRY(complete_count(owner, "top_k", &args->top_k, 1, MAX_EXTENT));
    if (layout != NIB_INDEXED && args->top_k > 1)
        return BAD_ARGUMENT("args->top_k is %d; in the %s layout it must be 1", args->top_k,
                            nib_layout_name(layout));
    if (layout != NIB_INDEXED && args->expert_map)
        return BAD_ARGUMENT("args->expert_map is given; in the %s layout it must be NULL",
                            nib_layout_name(layout));
    if (layout == NIB_DENSE && args->routing)
        return BAD_ARGUMENT("args->routing is given; in the dense layout it must be NULL");
    if (layout != NIB_DENSE && args->m)
        REQUIRE(args->routing);
    NIB_TRY(check_aligned(owner, "routing", args->routing, args->routing_int64 ? 8 : 4));
    NIB_TRY(check_expert_map(args->expert_map, args->expert_map_size));
    NIB_TRY(check_integer(owner, "expected_m", args->expected_m, 0, MAX_EXTENT));
    args->expected_m = rows_expected(args->m, args->expected_m);
    return NIB_OK;
}

static nib_status input_intake(const nib_op *op, const nib_matrix *given, int64_t rows,
                               nib_matrix *x) {
    const nib_weights_desc *desc = &op->weights->desc;
    NIB_TRY(matrix_intake(MATRIX_NAME("x"), desc->target, given, x));
    bool is_rounded = x->encoding.format == NIB_F32 && op->options.takes_f32;
    if (is_rounded || (format_is_float(x->encoding.format) && !format_is_float(desc->acts.format)))
        NIB_TRY(check_unquantized_scales(x, &desc->acts));
    else
        NIB_TRY(check_same_encoding("x", &x->encoding, &desc->acts));
    NIB_TRY(check_matrix_shape(MATRIX_NAME("x"), x, rows, desc->k));
    NIB_TRY(check_integer("x->", "slices", x->slices, 1, 1));
    return check_vector_access(MATRIX_NAME("x"), desc->target, x);
}

static nib_status complete_output(const nib_op *op, int64_t rows, nib_run_args *args) {
    if (args->residual && !op->options.adds_residual)
        return BAD_ARGUMENT("args->residual is given; the operation must then be prepared with "
                            "options->adds_residual");
    REQUIRE(args->y);
    NIB_TRY(complete_like_y(op, rows, "y", args->y, "y_stride", &args->y_stride));
    NIB_TRY(complete_like_y(op, rows, "residual", args->residual, "residual_stride",
                            &args->residual_stride));
    NIB_TRY(complete_bias("bias", args->bias, &args->bias_type));
    return check_aligned(owner, "row_weights", args->row_weights, sizeof(float));
}

static nib_status check_memory(const nib_op *op, const nib_run_args *args, int64_t rows,
                               size_t workspace_bytes) {
    memory_use use;
    use.count = 0;
    use_rows(&use, RESULT, "args->y", args->y, y_row_bytes(op), args->y_stride, rows);
    use_bytes(&use, WRITTEN, "args->workspace", args->workspace, workspace_bytes);
    if (args->x)
        use_matrix(&use, READ, "x->", args->x);
    else
        use_bytes(&use, READ, "args->prepared", args->prepared, op_prepared_size(op, args->m));
    use_weights(&use, "the packed weights", op->weights);
    use_rows(&use, READ_IN_PLACE, "args->residual", args->residual, y_row_bytes(op),
             args->residual_stride, rows);
    use_bytes(&use, READ, "args->bias", args->bias, bias_bytes(op, args->bias_type));
    use_bytes(&use, READ, "args->row_weights", args->row_weights, 4 * rows);
    use_rows(&use, READ, "args->routing", args->routing,
             args->routing_cols * (args->routing_int64 ? 8 : 4), args->routing_stride,
             routing_rows(op, args));
    use_bytes(&use, READ, "args->expert_map", args->expert_map, 4 * (size_t)args->expert_map_size);
    return check_overlaps(&use);
}

nib_status nib_run(const nib_op *op, const nib_run_args *args) {
    DEFAULT_FLOAT_MODE();
    nib_run_args run;
    NIB_TRY(struct_read("args", args, SIZE_THROUGH(nib_run_args, stream), &run, sizeof run));
    NIB_TRY(op_check_m(op, run.m));
    NIB_TRY(complete_routing(op->options.layout, &run));
    NIB_TRY(complete_routing_rows(op, &run));
    NIB_TRY(check_threads("args->threads->", run.threads));
    if (!run.m || !op->impl)
        return NIB_OK;

    const nib_weights_desc *desc = &op->weights->desc;
    int64_t rows = output_rows(desc, op->options.layout, run.m);
    if (!run.x == !run.prepared)
        return BAD_ARGUMENT("args->x and args->prepared are both %s; give exactly one",
                            run.x ? "given" : "NULL");
    nib_matrix x;
    if (run.x) {
        NIB_TRY(input_intake(op, run.x, ceil_div(rows, run.top_k), &x));
        run.x = &x;
    }
    NIB_TRY(check_aligned(owner, "prepared", run.prepared, VECTOR_ALIGNMENT));
    NIB_TRY(complete_output(op, rows, &run));
    size_t workspace_bytes = op_workspace_size(op, run.m);
    NIB_TRY(check_buffer("args->workspace", run.workspace, "args->workspace_bytes",
                         run.workspace_bytes, "nib_workspace_size", workspace_bytes));
    NIB_TRY(check_memory(op, &run, rows, workspace_bytes));
    return op->weights->backend->run(op->impl, &run);
}
