/* An operation on a GPU, and the calls on it. backend/backend.h says what each call does. */
#ifndef NIB_CUDA_OP_H
#define NIB_CUDA_OP_H

#include "backend/backend.h"
#include "cuda/input.h"
#include "gemv/args.h"
#include "plan/schedule.h"
#include "plan/specs.h"

typedef struct cuda_op {
    nib_weights_desc desc;
    nib_options options;
    gpu device;
    gemm_problem problem; /* points into the three above */
    const void *packed;
    plan_schedule schedule;
    const kernel *kernels[MAX_VARIANTS][ROLES]; /* NULL for a role that is not needed */
    bool fell_back;
} cuda_op;

static inline const int32_t *op_column_order(const cuda_op *op) {
    int64_t offset = op->problem.packing.column_order_offset;
    return offset ? (const int32_t *)((const char *)op->packed + offset) : NULL;
}

/* The caller's GPU, if its kernels are the target's. */
nib_status gpu_of_target(nib_target target, gpu *device);

/* Refuses, by name, any of the matrix's arrays that the GPU cannot address. */
nib_status check_matrix_pointers(const nib_matrix *matrix, const char *name);

nib_status cuda_survey(const nib_weights_desc *desc, pack_job *jobs, int32_t count, void *stream);
nib_status cuda_pack(const nib_weights_desc *desc, const pack_job *jobs, int32_t count,
                     void *stream);
nib_status cuda_unpack(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                       void *stream);

nib_status cuda_plan_list(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                          nib_plan *plans, int32_t capacity, int32_t *count);
nib_status cuda_plan_record(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            const nib_plan *plan);
nib_status cuda_compile(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                        const char *folder, int32_t *files);
nib_status cuda_prepare(const nib_weights_desc *desc, const nib_options *options,
                        const void *packed, void **op, int32_t *limit);
void cuda_op_plan(const void *op, int64_t m, int64_t expected_m, nib_plan *plan);

/* Points each bucket that has a recorded plan at that plan in `list`. */
void tuned_plans_find(const cuda_op *op, const plan_list *list, const gemm_plan *tuned[BUCKETS]);

/* It changes whenever the recorded plans may have, and is zero while there are none. */
typedef struct file_stamp {
    int64_t device, inode, bytes, changed_ns;
} file_stamp;
file_stamp tuned_plans_stamp(void);

/* Schedules that this process has already made. */
typedef struct schedule_key {
    nib_weights_desc desc;
    nib_options options;
    gpu device;
    file_stamp tuned_plans;
} schedule_key;
void schedule_key_of(const cuda_op *op, schedule_key *key);
bool schedule_recall(const schedule_key *key, plan_schedule *schedule);
void schedule_remember(const schedule_key *key, const plan_schedule *schedule);

/* Runs the kernels of `op` that have no verdict yet beside `portable`'s, and gives them one. */
nib_status native_check(const cuda_op *op, const cuda_op *portable);

/* Where the schedule has the plan for a run. The hint never changes the form of prepared input. */
int op_bucket(const cuda_op *op, int64_t m, int64_t expected_m);

size_t cuda_workspace_size(const void *op, int64_t m);
size_t cuda_prepared_size(const void *op, int64_t m);
nib_status cuda_run(const void *op, const nib_run_args *args);

/* How a run joins the other kernels of a layer. Alone, it has only the options' `pdl`. */
typedef struct run_link {
    bool pdl;               /* for its first kernel */
    bool routed, old_tiles; /* its tiles are written; and before the previous kernel started */
    const int *order, *positions; /* as in route_args. Y's rows are then in that order. */
    choose_args choice;           /* as in gemv_args */
} run_link;

/* cuda_run, for a caller that has entered the context and checked the pointers. */
nib_status op_launch(const cuda_op *op, const nib_run_args *args, run_link link);

static inline const gemm_plan *op_plan_for(const cuda_op *op, int64_t m, int64_t expected_m) {
    return &op->schedule.plans[op_bucket(op, m, expected_m)];
}

/* The routing kernel's arguments for a run, and then its launch. The first table is the run's own,
 * if its kernel reads one. */
route_args op_route_args(const cuda_op *op, const nib_run_args *args);
launch route_launch(route_args *routing);

/* The arguments of a gemv kernel that multiplies by the operation's weights. With `quantises` it
 * reads args->x, and otherwise `gemm` is to be told where its operands are. */
gemv_args op_gemv_args(const cuda_op *op, const gemm_plan *plan, const nib_run_args *args,
                       bool quantises);

#endif
