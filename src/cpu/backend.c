/* The CPU's table of calls. */
#include "cpu/grid_levels.h"
#include "cpu/norm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static nib_status allocate(size_t bytes, void **memory) {
    if (posix_memalign(memory, 256, bytes) == 0)
        return NIB_OK;
    return nib_set_error(NIB_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
}

static nib_status copy(void *to, const void *from, size_t bytes) {
    memmove(to, from, bytes);
    return NIB_OK;
}

static int compare_times(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

static nib_status time_work(nib_timed_work work, void *context, int32_t calls,
                            double *microseconds) {
    double times[7];
    for (int i = 0; i < NIB_COUNT(times); i++) {
        double start = cpu_microseconds();
        for (int32_t call = 0; call < calls; call++)
            NIB_TRY(work(context, call, NULL));
        times[i] = (cpu_microseconds() - start) / calls;
    }
    qsort(times, NIB_COUNT(times), sizeof times[0], compare_times);
    *microseconds = times[NIB_COUNT(times) / 2];
    return NIB_OK;
}

static size_t slice_bytes(const nib_weights_desc *desc) { return cpu_packing_of(desc).slice_bytes; }

/* A pass over small pages misses the TLB on each. */
static void adopt_weights(void *memory, size_t bytes) {
    const uintptr_t huge_page = 2 << 20, skipped = -(uintptr_t)memory % huge_page;
    if (bytes >= skipped + huge_page)
        madvise((char *)memory + skipped, (bytes - skipped) / huge_page * huge_page, MADV_HUGEPAGE);
}

static nib_status survey(const nib_weights_desc *desc, pack_job *jobs, int32_t count,
                         void *stream) {
    (void)desc, (void)stream;
    for (pack_job *job = jobs; job < jobs + count; job++) {
        NIB_TRY(matrix_check_order(&job->source));
        job->range = matrix_range(&job->source);
    }
    return NIB_OK;
}

static nib_status pack(const nib_weights_desc *desc, const pack_job *jobs, int32_t count,
                       void *stream) {
    (void)stream;
    cpu_packing packing = cpu_packing_of(desc);
    for (const pack_job *job = jobs; job < jobs + count; job++)
        cpu_pack(&packing, &job->source, job->threads, job->slice);
    return NIB_OK;
}

static nib_status check_ggml_scales(const nib_matrix *to) {
    for (int64_t row = 0; row < to->rows; row++) {
        scale_row scales = matrix_scale_row(to, row);
        for (int64_t block = 0; block < matrix_scale_cols(to); block++)
            if (*scale_in(scales, block) >= 0x7F)
                return UNSUPPORTED("row %lld has a negative or NaN scale, which "
                                   "to->scale_layout gguf cannot hold",
                                   (long long)row);
    }
    return NIB_OK;
}

static nib_status unpack(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                         void *stream) {
    (void)stream;
    cpu_packing packing = cpu_packing_of(desc);
    cpu_unpack(&packing, slice, to);
    bool to_ggml = to->scale_layout == NIB_SCALES_GGUF && to->encoding.format == NIB_NVFP4;
    return to_ggml ? check_ggml_scales(to) : NIB_OK;
}

/* The tiles are the same in every plan. */
static const nib_plan only_plan = {
    .size = sizeof(nib_plan),
    .kernel = NIB_KERNEL_CPU,
    .block_m = TASK_ROWS,
    .block_n = STRIP,
    .block_k = BLOCK,
    .stages = 1,
    .split_k = 1,
    .cluster_n = 1,
    .range = NIB_RANGE_ANY,
};

static nib_status check_constraint(const char *name, int32_t wanted, int32_t only) {
    if (!wanted || wanted == only)
        return NIB_OK;
    return UNSUPPORTED("options->%s is %d; on the cpu it must be %d", name, wanted, only);
}

static nib_status check_constraints(const nib_options *options) {
    if (options->kernel && options->kernel != NIB_KERNEL_CPU)
        return UNSUPPORTED("options->kernel is %s; on the cpu it must be auto or cpu",
                           nib_kernel_name(options->kernel));
    NIB_TRY(check_constraint("block_m", options->block_m, only_plan.block_m));
    NIB_TRY(check_constraint("block_n", options->block_n, only_plan.block_n));
    NIB_TRY(check_constraint("block_k", options->block_k, only_plan.block_k));
    NIB_TRY(check_constraint("stages", options->stages, only_plan.stages));
    NIB_TRY(check_constraint("split_k", options->split_k, only_plan.split_k));
    return check_constraint("cluster_n", options->cluster_n, only_plan.cluster_n);
}

static cpu_route route_of(const nib_weights_desc *desc, const cpu_level *level) {
    const nib_encoding *acts = &desc->acts;
    if (acts->format == NIB_Q8_1)
        return level->has_int8_route && !(desc->weights.flags & NIB_HAS_COLUMN_ORDER) ? ROUTE_INT8
                                                                                      : ROUTE_F32;
    bool has_float_scales = format_get(acts->format)->scale == SCALE_FLOAT && acts->group;
    bool fits_bf16 =
        desc->weights.format != NIB_F16 && acts->format != NIB_F16 && !has_float_scales;
    return level->has_bf16_route && fits_bf16 ? ROUTE_BF16 : ROUTE_F32;
}

static nib_status describe_op(const nib_weights_desc *desc, const nib_options *options,
                              const void *packed, cpu_op *op) {
    NIB_TRY(check_constraints(options));
    *op = (cpu_op){*desc, *options, .packing = cpu_packing_of(desc), .packed = packed};
    const cpu_level *level = cpu_level_of(options);
    if (!level)
        return UNSUPPORTED("options->cpu_level is %s, which this processor lacks; its best is %s",
                           nib_cpu_level_name(options->cpu_level),
                           nib_cpu_level_name(cpu_level_of(NULL)->name));
    op->options.cpu_level = level->name;
    op->options.cpu_threads = cpu_thread_count(options);
    op->route = route_of(desc, level);
    return NIB_OK;
}

static void op_plan(const void *handle, int64_t m, int64_t expected_m, nib_plan *plan) {
    (void)m, (void)expected_m;
    static const char *const routes[] = {"int8", "bf16", "f32"};
    const cpu_op *op = handle;
    *plan = only_plan;
    snprintf(plan->route, sizeof plan->route, "%s", routes[op->route]);
    plan->threads = op->options.cpu_threads;
    plan->cpu_level = op->options.cpu_level;
}

static nib_status plan_list(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            nib_plan *plans, int32_t capacity, int32_t *count) {
    cpu_op op;
    NIB_TRY(describe_op(desc, options, NULL, &op));
    if (capacity)
        op_plan(&op, m, m, plans);
    *count = 1;
    return NIB_OK;
}

static nib_status prepare(const nib_weights_desc *desc, const nib_options *options,
                          const void *packed, void **op, int32_t *limit) {
    cpu_op described;
    NIB_TRY(describe_op(desc, options, packed, &described));
    cpu_start_threads(options);
    if (format_get(desc->weights.format)->gguf.grid.kind)
        cpu_fill_grid_levels();
    *limit = only_plan.range;
    return make_handle(&described, sizeof described, op);
}

static nib_matrix prepared_shape(const cpu_op *op, int64_t m) {
    return matrix_compact(&op->desc.acts, NIB_SCALES_ROW_MAJOR,
                          output_rows(&op->desc, op->options.layout, m), op->desc.k);
}

/* Elements, block scales and row scales lie one after another, each aligned to 16 bytes. */
static size_t prepared_size(const void *op, int64_t m) {
    nib_matrix x = prepared_shape(op, m);
    return round_up(x.rows * x.data_stride, 16) + round_up(matrix_scales_size(&x), 16) +
           round_up(4 * x.rows, 16);
}

nib_matrix cpu_prepared_matrix(const cpu_op *op, int64_t m, const void *prepared) {
    nib_matrix x = prepared_shape(op, m);
    char *scales = (char *)prepared + round_up(x.rows * x.data_stride, 16);
    x.data = (void *)prepared;
    x.scales = x.encoding.group ? scales : NULL;
    if (encoding_needs_outer_scale(&x.encoding))
        x.row_scales = (float *)(scales + round_up(matrix_scales_size(&x), 16));
    return x;
}

/* The workspace starts with room for quantised or rounded input. */
static size_t scratch_offset(const cpu_op *op, int64_t m) {
    return format_is_float(op->desc.acts.format) && !op->options.takes_f32 ? 0
                                                                           : prepared_size(op, m);
}

static size_t workspace_size(const void *op, int64_t m) {
    return scratch_offset(op, m) + cpu_scratch_bytes(op, m);
}

nib_status cpu_run(const void *handle, const nib_run_args *args) {
    const cpu_op *op = handle;
    cpu_op on_other_threads;
    if (args->threads) {
        on_other_threads = *op;
        cpu_replace_threads(&on_other_threads.options, args->threads);
        op = &on_other_threads;
    }
    void *scratch = (char *)args->workspace + scratch_offset(op, args->m);
    if (args->x && args->x->encoding.format == op->desc.acts.format) {
        cpu_multiply(op, args->x, args, scratch);
        return NIB_OK;
    }
    if (args->x)
        cpu_quantize(&(cpu_quantizer){{.rounding = op->options.rounding}, op},
                     &(image_job){args->x, .image = args->workspace, .m = args->m});
    nib_matrix x = cpu_prepared_matrix(op, args->m, args->x ? args->workspace : args->prepared);
    cpu_multiply(op, &x, args, scratch);
    return NIB_OK;
}

static nib_status quantizer_create(const nib_quantizer_desc *desc, const void *consumer,
                                   void **quantizer) {
    return make_handle(&(cpu_quantizer){*desc, consumer}, sizeof(cpu_quantizer), quantizer);
}

const backend cpu_backend = {
    .alloc = allocate,
    .free = free,
    .copy = copy,
    .time = time_work,
    .slice_bytes = slice_bytes,
    .adopt_weights = adopt_weights,
    .survey = survey,
    .pack = pack,
    .unpack = unpack,
    .plan_list = plan_list,
    .prepare = prepare,
    .op_plan = op_plan,
    .workspace_size = workspace_size,
    .prepared_size = prepared_size,
    .run = cpu_run,
    .quantizer_create = quantizer_create,
    .quantize = cpu_quantize,
    .norm_create = cpu_norm_create,
    .norm_plan = cpu_norm_plan,
    .norm_run = cpu_norm_run,
    .sinkhorn_run = cpu_sinkhorn_run,
    .moe_gate_up_layout = NIB_CONTIGUOUS,
    .moe_run = cpu_moe_run,
};
