/* Checks of problems and options, and the calls that need no handle. */
#include "api/handles.h"

nib_status nib_supports(nib_target target, nib_format weights, nib_format acts, nib_layout layout) {
    NIB_TRY(check_enum("", "target", NAME_TARGET, target));
    NIB_TRY(check_enum("", "weights", NAME_FORMAT, weights));
    NIB_TRY(check_enum("", "acts", NAME_FORMAT, acts));
    NIB_TRY(check_enum("", "layout", NAME_LAYOUT, layout));
    return pair_check(weights, acts);
}

nib_status weights_desc_intake(const nib_weights_desc *given, nib_weights_desc *desc) {
    NIB_TRY(struct_read("desc", given, SIZE_THROUGH(nib_weights_desc, halves), desc, sizeof *desc));
    NIB_TRY(check_enum("desc->", "target", NAME_TARGET, desc->target));
    NIB_TRY(check_enum("desc->", "halves", NAME_HALVES, desc->halves));
    NIB_TRY(encoding_complete("desc->weights.", &desc->weights));
    NIB_TRY(encoding_complete("desc->acts.", &desc->acts));
    NIB_TRY(pair_check_encodings(&desc->weights, &desc->acts));
    NIB_TRY(check_activation_encoding("desc->acts", &desc->acts));

    NIB_TRY(complete_count("desc->", "experts", &desc->experts, 1, MAX_EXPERTS));
    NIB_TRY(check_integer("desc->", "n", desc->n, 0, MAX_EXTENT));
    NIB_TRY(check_integer("desc->", "k", desc->k, 1, MAX_K));
    NIB_TRY(check_area("experts * n x k", desc->experts * desc->n, desc->k));
    NIB_TRY(check_whole_blocks("desc->", "k", desc->k, desc->weights.format));
    NIB_TRY(check_whole_blocks("desc->", "k", desc->k, desc->acts.format));
    if (desc->halves && desc->n % 2)
        return BAD_ARGUMENT("desc->n is %" PRId64 "; with halves it must be even", desc->n);
    return NIB_OK;
}

nib_status check_threads(const char *owner, const nib_threads *threads) {
    return threads ? check_integer(owner, "count", threads->count, 0, MAX_EXTENT) : NIB_OK;
}

nib_status options_intake(const nib_weights_desc *desc, const nib_options *given,
                          nib_options *options) {
    const char *owner = "options->";
    *options = (nib_options){.size = sizeof *options};
    if (given)
        NIB_TRY(struct_read("options", given, SIZE_THROUGH(nib_options, parallel_context), options,
                            sizeof *options));
    nib_format usual_type = desc->acts.format == NIB_F16 ? NIB_F16 : NIB_BF16;
    NIB_TRY(complete_type(owner, "out_type", &options->out_type, usual_type));
    NIB_TRY(check_enum(owner, "layout", NAME_LAYOUT, options->layout));
    NIB_TRY(check_enum(owner, "rounding", NAME_ROUNDING, options->rounding));
    NIB_TRY(check_enum(owner, "kernel", NAME_KERNEL, options->kernel));
    NIB_TRY(check_enum(owner, "cpu_level", NAME_CPU_LEVEL, options->cpu_level));
    NIB_TRY(check_integer(owner, "cpu_threads", options->cpu_threads, 0, MAX_EXTENT));
    if (options->takes_f32 && desc->target != NIB_CPU)
        return UNSUPPORTED("options->takes_f32 is set; it is only for the cpu");
    NIB_TRY(check_activation(owner, options->activation, options->activation_alpha,
                             options->activation_limit, desc->halves));
    NIB_TRY(check_integer(owner, "range", options->range, 0, NIB_RANGE_ANY));
    NIB_TRY(check_integer(owner, "max_m", options->max_m, 0, MAX_EXTENT));
    NIB_TRY(check_integer(owner, "block_m", options->block_m, 0, MAX_EXTENT));
    NIB_TRY(check_integer(owner, "block_n", options->block_n, 0, MAX_EXTENT));
    NIB_TRY(check_integer(owner, "block_k", options->block_k, 0, MAX_EXTENT));
    NIB_TRY(check_integer(owner, "stages", options->stages, 0, MAX_EXTENT));
    NIB_TRY(check_integer(owner, "split_k", options->split_k, 0, MAX_EXTENT));
    return check_integer(owner, "cluster_n", options->cluster_n, 0, MAX_EXTENT);
}

nib_status check_m(const nib_weights_desc *desc, const nib_options *options, int64_t m) {
    NIB_TRY(check_integer("", "m", m, 0, MAX_EXTENT));
    if (options->max_m && m > options->max_m)
        return BAD_ARGUMENT("m is %" PRId64 "; it must be at most options->max_m, %" PRId64, m,
                            options->max_m);
    int64_t rows = output_rows(desc, options->layout, m);
    NIB_TRY(check_integer("", "experts * m", rows, 0, MAX_EXTENT));
    return check_area("m x the larger of n and k", rows, max_i64(desc->n, desc->k));
}
