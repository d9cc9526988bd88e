#include "plan/specs.h"

#include "routing/args.h"

#include <assert.h>

static_assert(FORMAT_F32 == NIB_F32 && FORMAT_BF16 == NIB_BF16 && FORMAT_F16 == NIB_F16 &&
                  FORMAT_MXFP4 == NIB_MXFP4 && FORMAT_NVFP4 == NIB_NVFP4 &&
                  FORMAT_MXFP8 == NIB_MXFP8 && FORMAT_FP8 == NIB_FP8 && FORMAT_INT2 == NIB_INT2 &&
                  FORMAT_INT3 == NIB_INT3 && FORMAT_INT4 == NIB_INT4 && FORMAT_INT8 == NIB_INT8 &&
                  FORMAT_Q8_1 == NIB_Q8_1,
              "kernels and host number the formats alike");
static_assert((int)ROUTE_INDEXED == NIB_INDEXED && (int)ROUTE_CONTIGUOUS == NIB_CONTIGUOUS &&
                  (int)ROUTE_MASKED == NIB_MASKED,
              "and the layouts");

static kernel_spec weights_spec(const nib_weights_desc *desc, const char *source,
                                const char *entry) {
    const nib_encoding *w = &desc->weights;
    packed_layout p = packing_of(desc);
    kernel_spec spec = {.source = source, .entry = entry, .target = desc->target};
    kernel_define(&spec, "W_FORMAT", (int)w->format);
    kernel_define(&spec, "W_BITS", p.bits);
    kernel_define(&spec, "W_GROUP", p.group);
    kernel_define(&spec, "W_SCALE_TYPE", (int)p.scale_type);
    kernel_define(&spec, "W_SHARED_SCALES", p.shared_scales);
    kernel_define(&spec, "W_LANE_BLOCKS", p.lane_blocks);
    kernel_define(&spec, "W_CORE_MATRICES", p.core_matrices);
    kernel_define(&spec, "W_GRID_BYTES", p.grid_bytes);
    kernel_define(&spec, "W_ZEROS", p.zero_points);
    kernel_define(&spec, "PLACEMENT", OPERAND_BITS(p.placement) == 8 ? OPERAND_E4M3 : p.placement);
    kernel_define(&spec, "CHUNK_K", p.chunk_k);
    kernel_define(&spec, "CHUNK_BYTES", p.chunk_bytes);
    return spec;
}

kernel_spec pack_spec(const nib_weights_desc *desc) {
    bool gguf = format_is_gguf(desc->weights.format);
    kernel_spec spec =
        weights_spec(desc, gguf ? "pack/pack_gguf.cu" : "pack/pack.cu", "nibble_pack");
    kernel_define(&spec, "WIDENS_TO_F16", wide_operand(desc) == OPERAND_F16);
    return spec;
}

kernel_spec unpack_spec(const nib_weights_desc *desc) {
    bool gguf = format_is_gguf(desc->weights.format);
    return weights_spec(desc, gguf ? "pack/unpack_gguf.cu" : "pack/unpack.cu", "nibble_unpack");
}

kernel_spec route_spec(nib_target target) {
    return (kernel_spec){"routing/route.cu", "nibble_route", target, ""};
}

static kernel_spec multiply_spec(const gemm_problem *problem, const gemm_tiling *t, int stages) {
    const kernel_family *family = t->family;
    kernel_spec spec = weights_spec(problem->desc, family->source, family->entry);
    kernel_define(&spec, "OPERAND", t->operand);
    kernel_define(&spec, "X_GROUP", OPERAND_IS_SCALED(t->operand) ? problem->desc->acts.group : 0);
    kernel_define(&spec, "LATE_SCALES", scales_late(problem, t));
    kernel_define(&spec, "OUT_TYPE", (int)problem->options->out_type);
    kernel_define(&spec, "ACTIVATION", (int)problem->options->activation);
    kernel_define(&spec, "RESIDUAL", problem->options->adds_residual);
    kernel_define(&spec, "GROUPED", problem->options->layout != NIB_DENSE);
    kernel_define(&spec, "BLOCK_M", t->block_m);
    kernel_define(&spec, "BLOCK_N", t->block_n);
    kernel_define(&spec, "BLOCK_K", t->block_k);
    kernel_define(&spec, "THREADS", t->threads);
    kernel_define(&spec, "CTAS_PER_SM", t->most_ctas_per_sm);
    kernel_define(&spec, "HEADER_BYTES", t->header_bytes);
    kernel_define(&spec, "STAGE_BYTES", t->stage_bytes);
    if (family->compiles_stages)
        kernel_define(&spec, "STAGES", stages);
    else
        kernel_define(&spec, "MAX_STAGES", MAX_STAGES);
    if (uses_tma(t)) {
        kernel_define(&spec, "INDEXED", family->gathers && problem->options->layout == NIB_INDEXED);
        kernel_define(&spec, "STAGING_BYTES", t->staging_bytes);
        kernel_define(&spec, "BARE_WEIGHTS", family->bare_weights);
        kernel_define(&spec, "SPLITS_IN_MEMORY", family->splits_in_memory);
        kernel_define(&spec, "PIECE_BYTES", piece_bytes(&problem->packing));
    }
    spec.most_shared_memory = routes_itself(t);
    if (family->define)
        family->define(problem, t, &spec);
    return spec;
}

input_config input_config_of(const gemm_problem *problem, const gemm_tiling *tiling,
                             bool from_float) {
    return (input_config){
        .target = problem->desc->target,
        .acts = problem->desc->acts,
        .from_float = from_float,
        .to_prepared = true,
        .form = prepared_form_of(problem, tiling),
        .rounding = problem->options->rounding,
    };
}

gemm_tiling wide_rows_tiling(const gemm_problem *problem) {
    const kernel_family *f = &general_family;
    gemm_tiling t = {f, OPERAND_BF16, f->block_m[0], f->block_n[0], f->block_k[0]};
    f->complete(problem, &t);
    return t;
}

static bool has_role(const gemm_problem *problem, const gemm_tiling *t, kernel_role role) {
    switch (role) {
    case ROLE_FROM_STANDARD:
        return needs_input_pass(problem, t);
    case ROLE_FROM_FLOAT:
        return !format_is_float(problem->desc->acts.format) && !routes_itself(t);
    case ROLE_ROUTE:
        return problem->options->layout != NIB_DENSE && !routes_itself(t);
    case ROLE_GATHER:
        return problem->options->layout == NIB_INDEXED && uses_tma(t);
    case ROLE_FINISH:
        return t->family->splits_in_memory && t->split_fragments != NO_SPLIT &&
               problem->options->split_k != 1;
    case ROLE_WIDE_ROWS:
        return has_wide_rows(problem, t);
    default:
        return true;
    }
}

bool role_spec(const gemm_problem *problem, const gemm_plan *plan, kernel_role role,
               kernel_spec *spec) {
    nib_target target = problem->desc->target;
    if (!has_role(problem, &plan->tiling, role))
        return false;
    if (role == ROLE_MULTIPLY) {
        *spec = multiply_spec(problem, &plan->tiling, plan->stages);
    } else if (role == ROLE_WIDE_ROWS) {
        gemm_tiling general = wide_rows_tiling(problem);
        *spec = multiply_spec(problem, &general, 1);
    } else if (role == ROLE_FINISH) {
        gemm_tiling small = wide_rows_tiling(problem);
        small.operand = plan->tiling.operand;
        *spec = multiply_spec(problem, &small, 1);
        kernel_define(spec, "MAX_SPLIT", MAX_SPLIT);
        spec->source = "mma/finish.cu";
        spec->entry = "nibble_finish";
    } else if (role == ROLE_ROUTE) {
        *spec = route_spec(target);
    } else if (role == ROLE_GATHER) {
        *spec = (kernel_spec){"routing/gather.cu", "nibble_gather", target, ""};
    } else {
        input_config config = input_config_of(problem, &plan->tiling, role == ROLE_FROM_FLOAT);
        input_kernel_spec(&config, spec);
    }
    return true;
}
