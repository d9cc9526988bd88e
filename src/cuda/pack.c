/* Packing and unpacking one expert. */
#include "common/args.h"
#include "cuda/op.h"
#include "format/matrix.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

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

static nib_status run_tiles(const gpu *device, const kernel_spec *spec, const pack_args *args,
                            void *stream) {
    const kernel *tile_kernel;
    NIB_TRY(kernels_load(device, spec, 1, &tile_kernel));
    launch how = {{(unsigned)ceil_div(args->n, 16)}, PACK_THREADS, .stream = stream};
    NIB_TRY(kernel_launch(tile_kernel, &how, args));
    return gpu_wait(stream);
}

static nib_status read_findings(const nib_weights_desc *desc, const int32_t *findings,
                                int32_t *range) {
    if (findings[PACK_BAD_ZERO_POINT])
        return nib_set_error(NIB_ERROR_ARGUMENT, "a zero point is %d; %s weights take %s",
                             findings[PACK_BAD_ZERO_POINT], format_get(desc->weights.format)->name,
                             desc->weights.format == NIB_INT8 ? "-128 to 128" : "0 to 127");
    const uint8_t *seen = (const uint8_t *)(findings + PACK_RANGE_FLAGS);
    for (*range = NIB_RANGE_ANY; *range > 0 && !seen[*range];)
        --*range;
    return NIB_OK;
}

static nib_status survey(const gpu *device, const nib_weights_desc *desc, pack_args args,
                         void *stream, int32_t *range) {
    NIB_TRY(mailbox_take(&args.findings));
    args.dry_run = 1;
    kernel_spec spec = pack_spec(desc);
    nib_status status = run_tiles(device, &spec, &args, stream);
    if (status == NIB_OK)
        status = read_findings(desc, args.findings, range);
    mailbox_return(args.findings);
    return status;
}

static nib_status check_column_order(const nib_matrix *source) {
    size_t bytes = (size_t)source->cols * sizeof(int32_t);
    int32_t *order = malloc(bytes);
    if (!order)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory while checking column_order");
    nib_status status = gpu_copy(order, source->column_order, bytes);
    if (status == NIB_OK)
        status = matrix_check_order(&(nib_matrix){.cols = source->cols, .column_order = order});
    free(order);
    return status;
}

nib_status cuda_pack(const nib_weights_desc *desc, const nib_matrix *source, void *slice,
                     int32_t limit, void *stream, int32_t *range) {
    gpu device;
    NIB_TRY(gpu_of_target(desc->target, &device));
    NIB_TRY(gpu_check_weights(slice));
    NIB_TRY(check_matrix_pointers(source, "source"));
    pack_args args = pack_args_of(desc, source, slice);
    NIB_TRY(survey(&device, desc, args, stream, range));
    if (*range > limit)
        return NIB_OK;
    int64_t order_offset = packing_of(desc).column_order_offset;
    if (order_offset) {
        NIB_TRY(check_column_order(source));
        NIB_TRY(gpu_copy(args.slice + order_offset, source->column_order,
                         (size_t)desc->k * sizeof(int32_t)));
    }
    kernel_spec spec = pack_spec(desc);
    return run_tiles(&device, &spec, &args, stream);
}

static nib_status clear_tiled_scales(const nib_matrix *to) {
    size_t bytes = (size_t)matrix_scales_size(to);
    void *zeros = calloc(bytes, 1);
    if (!zeros)
        return nib_set_error(NIB_ERROR_MEMORY, "out of memory while unpacking");
    nib_status status = gpu_copy(to->scales, zeros, bytes);
    free(zeros);
    return status;
}

nib_status cuda_unpack(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                       void *stream) {
    gpu device;
    NIB_TRY(gpu_of_target(desc->target, &device));
    NIB_TRY(check_matrix_pointers(to, "to"));
    pack_args args = pack_args_of(desc, to, slice);
    if (args.tiled_scales)
        NIB_TRY(clear_tiled_scales(to));
    kernel_spec spec = unpack_spec(desc);
    return run_tiles(&device, &spec, &args, stream);
}
