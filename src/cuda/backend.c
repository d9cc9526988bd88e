/* The GPU's table of calls, and the checks that they share. */
#include "base/phrase.h"
#include "cuda/moe.h"
#include "cuda/norm.h"
#include "cuda/quantizer.h"

nib_status gpu_of_target(nib_target target, gpu *device) {
    NIB_TRY(gpu_current(device));
    if (device->profile.target == target)
        return NIB_OK;
    return nib_set_error(NIB_ERROR_DEVICE, "the target is %s, but the current GPU is %s",
                         profile_of(target)->name, device->profile.name);
}

/* The full name is spelled only for a refusal, as every run comes here. */
static nib_status check_array(const void *pointer, const char *name, const char *field) {
    if (gpu_check_pointer(pointer, name) == NIB_OK)
        return NIB_OK;
    return gpu_check_pointer(pointer, phrase_of("%s->%s", name, field).text);
}

nib_status check_matrix_pointers(const nib_matrix *matrix, const char *name) {
    NIB_TRY(check_array(matrix->data, name, "data"));
    NIB_TRY(check_array(matrix->scales, name, "scales"));
    NIB_TRY(check_array(matrix->zero_points, name, "zero_points"));
    NIB_TRY(check_array(matrix->column_order, name, "column_order"));
    NIB_TRY(check_array(matrix->row_scales, name, "row_scales"));
    return check_array(matrix->tensor_scales, name, "tensor_scales");
}

static size_t slice_bytes(const nib_weights_desc *desc) {
    return (size_t)packing_of(desc).slice_bytes;
}

const backend cuda_backend = {
    .alloc = gpu_alloc,
    .free = gpu_free,
    .copy = gpu_copy,
    .time = gpu_time,
    .slice_bytes = slice_bytes,
    .survey = cuda_survey,
    .pack = cuda_pack,
    .unpack = cuda_unpack,
    .plan_list = cuda_plan_list,
    .plan_record = cuda_plan_record,
    .compile = cuda_compile,
    .prepare = cuda_prepare,
    .op_plan = cuda_op_plan,
    .workspace_size = cuda_workspace_size,
    .prepared_size = cuda_prepared_size,
    .run = cuda_run,
    .quantizer_create = cuda_quantizer_create,
    .quantize = cuda_quantizer_run,
    .norm_create = cuda_norm_create,
    .norm_plan = cuda_norm_plan,
    .norm_run = cuda_norm_run,
    .sinkhorn_create = cuda_sinkhorn_create,
    .sinkhorn_run = cuda_sinkhorn_run,
    .moe_gate_up_layout = NIB_INDEXED,
    .moe_prepare = cuda_moe_prepare,
    .moe_compile = cuda_moe_compile,
    .moe_plan = cuda_moe_plan,
    .moe_run = cuda_moe_run,
};
