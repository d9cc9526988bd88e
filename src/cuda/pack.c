/* Packing and unpacking experts. */
#include "common/args.h"
#include "cuda/op.h"

#include <assert.h>
#include <stdlib.h>

static_assert((int)PACK_FINDINGS <= MAILBOX_WORDS, "a mailbox holds the findings");

static pack_args pack_args_of(const nib_weights_desc *desc, const nib_matrix *matrix,
                              const void *slice) {
    packed_layout p = packing_of(desc);
    pack_args args = {
        .slice = (unsigned char *)slice,
        .data = matrix->data,
        .scales = matrix->scales,
        .zero_points = (unsigned char *)matrix->zero_points,
        .row_scales = matrix->row_scales,
        .tensor_scales = matrix->tensor_scales,
        .data_stride = matrix->data_stride,
        .scale_stride = matrix->scale_stride,
        .zero_stride = matrix->zero_stride,
        .row_info_offset = p.row_info_offset,
        .n = (int)desc->n,
        .k = (int)desc->k,
        .chunks = (int)p.chunks,
        .group_rows = (int)max_i64(desc->weights.group_rows, 1),
        .tiled_scales = matrix->scale_layout == NIB_SCALES_128X4,
        .split_halves = desc->halves == NIB_HALVES_SPLIT,
    };
    int64_t end = 0;
    for (int i = 0; i < NIB_MAX_SLICES; i++) {
        if (i < matrix->slices)
            end += matrix->slice_rows ? matrix->slice_rows[i] : desc->n / matrix->slices;
        args.slice_end[i] = (int)end;
    }
    return args;
}

static nib_status load_kernel(kernel_spec spec, const kernel **code) {
    gpu device;
    NIB_TRY(gpu_of_target(spec.target, &device));
    return kernels_load(&device, &spec, 1, code);
}

static nib_status launch_tiles(const kernel *code, const pack_args *args, void *stream) {
    launch how = {{(unsigned)ceil_div(args->n, 16)}, PACK_THREADS, .stream = stream};
    return kernel_launch(code, &how, args);
}

/* Kernels that were launched before a failure still use their arrays, so it waits for those too. */
static nib_status finish(nib_status launched, void *stream) {
    nib_status waited = gpu_wait(stream);
    return launched != NIB_OK ? launched : waited;
}

static nib_status read_findings(const nib_weights_desc *desc, const int32_t *findings,
                                int32_t *range) {
    if (findings[PACK_BAD_ZERO_POINT])
        return BAD_ARGUMENT("a zero point is %d; %s weights take %s", findings[PACK_BAD_ZERO_POINT],
                            format_get(desc->weights.format)->name,
                            desc->weights.format == NIB_INT8 ? "-128 to 128" : "0 to 127");
    const uint8_t *seen = (const uint8_t *)(findings + PACK_RANGE_FLAGS);
    for (*range = NIB_RANGE_ANY; *range > 0 && !seen[*range];)
        --*range;
    return NIB_OK;
}

static nib_status check_column_order(const nib_matrix *source) {
    size_t bytes = (size_t)source->cols * sizeof(int32_t);
    int32_t *order = malloc(bytes);
    CHECK_ALLOCATED(order);
    nib_status status = gpu_copy(order, source->column_order, bytes);
    if (status == NIB_OK)
        status = matrix_check_order(&(nib_matrix){.cols = source->cols, .column_order = order});
    free(order);
    return status;
}

static nib_status check_job(const pack_job *job) {
    NIB_TRY(gpu_check_weights(job->slice));
    NIB_TRY(check_matrix_pointers(&job->source, "source"));
    return job->source.column_order ? check_column_order(&job->source) : NIB_OK;
}

/* A dry run of the packing kernel, which reports to a mailbox of its own. */
static nib_status launch_survey(const kernel *code, const nib_weights_desc *desc,
                                const pack_job *job, int32_t **findings, void *stream) {
    NIB_TRY(mailbox_take(findings));
    pack_args args = pack_args_of(desc, &job->source, job->slice);
    args.findings = *findings;
    args.dry_run = 1;
    return launch_tiles(code, &args, stream);
}

nib_status cuda_survey(const nib_weights_desc *desc, pack_job *jobs, int32_t count, void *stream) {
    const kernel *code;
    NIB_TRY(load_kernel(pack_spec(desc), &code));
    for (int32_t i = 0; i < count; i++)
        NIB_TRY(check_job(&jobs[i]));
    int32_t **findings = (int32_t **)calloc((uint32_t)count, sizeof *findings);
    CHECK_ALLOCATED(findings);
    nib_status status = NIB_OK;
    for (int32_t i = 0; i < count && status == NIB_OK; i++)
        status = launch_survey(code, desc, &jobs[i], &findings[i], stream);
    status = finish(status, stream);
    for (int32_t i = 0; i < count && findings[i]; i++) {
        if (status == NIB_OK)
            status = read_findings(desc, findings[i], &jobs[i].range);
        mailbox_return(findings[i]);
    }
    free((void *)findings);
    return status;
}

nib_status cuda_pack(const nib_weights_desc *desc, const pack_job *jobs, int32_t count,
                     void *stream) {
    const kernel *code;
    NIB_TRY(load_kernel(pack_spec(desc), &code));
    int64_t order_offset = packing_of(desc).column_order_offset;
    for (int32_t i = 0; i < count && order_offset; i++)
        NIB_TRY(gpu_copy((char *)jobs[i].slice + order_offset, jobs[i].source.column_order,
                         (size_t)desc->k * sizeof(int32_t)));
    nib_status status = NIB_OK;
    for (int32_t i = 0; i < count && status == NIB_OK; i++) {
        pack_args args = pack_args_of(desc, &jobs[i].source, jobs[i].slice);
        status = launch_tiles(code, &args, stream);
    }
    return finish(status, stream);
}

static nib_status clear_tiled_scales(const nib_matrix *to) {
    size_t bytes = (size_t)matrix_scales_size(to);
    void *zeros = calloc(bytes, 1);
    CHECK_ALLOCATED(zeros);
    nib_status status = gpu_copy(to->scales, zeros, bytes);
    free(zeros);
    return status;
}

nib_status cuda_unpack(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                       void *stream) {
    const kernel *code;
    NIB_TRY(load_kernel(unpack_spec(desc), &code));
    NIB_TRY(check_matrix_pointers(to, "to"));
    pack_args args = pack_args_of(desc, to, slice);
    if (args.tiled_scales)
        NIB_TRY(clear_tiled_scales(to));
    return finish(launch_tiles(code, &args, stream), stream);
}
