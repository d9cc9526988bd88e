/* A norm and one run of it, checked and complete, as the back ends receive them. */
#ifndef NIB_PLAN_NORM_PROBLEM_H
#define NIB_PLAN_NORM_PROBLEM_H

#include "base/base.h"

typedef struct norm_problem {
    nib_norm_desc desc; /* with its affines NULL, in favour of these */
    nib_affine gate_in, gate_out, scale;
    const nib_quantizer_desc *image; /* NULL if there is no quantiser */
} norm_problem;

/* Every stride of a view with data is filled in. */
typedef struct norm_job {
    nib_norm_args args;
    int64_t bank_values; /* of V */
    int64_t image_rows;  /* in all banks; 0 if the run writes no image */
} norm_job;

static inline bool mixing_is_pre(nib_mixing mixing) {
    return mixing == NIB_MIX_PRE || mixing == NIB_MIX_PRE_ELEMENTWISE;
}

static inline bool mixing_sums_streams(nib_mixing mixing) {
    return mixing == NIB_MIX_POST_COMBINED || mixing_is_pre(mixing);
}

static inline bool mixing_has_x(nib_mixing mixing) {
    return mixing != NIB_MIX_NONE && !mixing_is_pre(mixing);
}

static inline bool mixing_has_gates(nib_mixing mixing) {
    return mixing != NIB_MIX_NONE && mixing != NIB_MIX_ADD;
}

/* Of V. */
static inline int32_t mixed_streams(const nib_norm_desc *desc) {
    return mixing_is_pre(desc->mixing) ? 1 : desc->streams;
}

static inline nib_format gate_type(const nib_norm_desc *desc) {
    return desc->mixing == NIB_MIX_PRE_ELEMENTWISE ? desc->x_type : NIB_F32;
}

static inline int64_t all_banks(const nib_norm_args *args) {
    return (int64_t)args->samples * args->banks;
}

static inline bool job_normalises(const norm_job *job) {
    return job->image_rows || job->args.f32.data || job->args.bf16.data || job->args.f16.data;
}

#endif
