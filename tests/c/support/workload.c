#include "workload.h"

#include <math.h>
#include <string.h>

#include "base/base.h"
#include "faults.h"

/* On input of ones every gate and up value is 32, and expert e's `down` gives 2^e. */
enum { EXPERTS = 2, SIZE = 256, GATE_UP_EXPONENT = -3, DOWN_EXPONENT = -8, GATED = 32 * 32 };

bool workload_case(int index, workload *w) {
    static const workload cases[] = {
        {NIB_CPU, NIB_BF16},  {NIB_CPU, NIB_Q8_1},   {NIB_SM60, NIB_Q8_1},   {NIB_SM75, NIB_MXFP8},
        {NIB_SM90, NIB_BF16}, {NIB_SM90, NIB_MXFP8}, {NIB_SM100, NIB_MXFP8}, {NIB_SM120, NIB_MXFP8},
    };
    if (index >= NIB_COUNT(cases))
        return false;
    *w = cases[index];
    w->tokens = 2;
    w->quantizes = w->normalises = w->acts != NIB_BF16;
    return true;
}

static nib_weights_desc describe(const workload *w, nib_halves halves) {
    int64_t n = halves ? 2 * SIZE : SIZE;
    return (nib_weights_desc){
        sizeof(nib_weights_desc), w->target, {NIB_MXFP4}, {w->acts}, EXPERTS, n, SIZE, halves};
}

static nib_status pack(const workload *w, nib_halves halves, void **memory, nib_weights **weights) {
    _Alignas(16) uint8_t codes[2 * SIZE][SIZE / 2], scales[2 * SIZE][SIZE / 32];
    nib_weights_desc desc = describe(w, halves);
    nib_matrix source = {sizeof source, desc.weights,  .rows = desc.n,
                         .cols = SIZE,  .data = codes, .scales = scales};
    size_t bytes;
    NIB_TRY(nib_packed_size(&desc, &bytes));
    NIB_TRY(nib_alloc(w->target, bytes, memory));
    NIB_TRY(nib_weights_create(&desc, *memory, bytes, weights));
    memset(codes, 0x22, sizeof codes);
    for (int expert = 0; expert < EXPERTS; expert++) {
        memset(scales, 127 + (halves ? GATE_UP_EXPONENT : DOWN_EXPONENT + expert), sizeof scales);
        NIB_TRY(nib_pack(*weights, expert, &source, NULL, NULL));
    }
    source.row_scales = (float[2 * SIZE]){0};
    return nib_unpack(*weights, 0, &source, NULL);
}

nib_status workload_pack(workload *w) {
    NIB_TRY(pack(w, NIB_HALVES_SPLIT, &w->memory[0], &w->gate_up));
    return pack(w, NIB_HALVES_NONE, &w->memory[1], &w->down);
}

static const nib_moe_desc top_1 = {sizeof top_1, 1};

static nib_options options_of(const workload *w, bool of_moe) {
    return (nib_options){sizeof(nib_options),
                         NIB_F32,
                         of_moe ? NIB_DENSE : NIB_INDEXED,
                         of_moe ? NIB_ACT_SWIGLU : NIB_ACT_NONE,
                         .max_m = w->tokens,
                         .cpu_threads = 3};
}

nib_status workload_prepare(workload *w) {
    nib_options options = options_of(w, false), moe_options = options_of(w, true);
    NIB_TRY(nib_prepare(w->down, &options, &w->op));
    NIB_TRY(nib_moe_create(w->gate_up, w->down, &top_1, &moe_options, &w->moe));
    if (!w->quantizes)
        return NIB_OK;
    nib_quantizer_desc desc = {sizeof desc, w->target, {w->acts}, .consumer = w->op};
    NIB_TRY(nib_quantizer_create(&desc, &w->quantizer));
    if (!w->normalises)
        return NIB_OK;
    nib_norm_desc norm = {sizeof norm, w->target, .width = SIZE, .type = NIB_BF16,
                          .quantizer = w->quantizer};
    NIB_TRY(nib_norm_create(&norm, &w->norm));
    nib_sinkhorn_desc sinkhorn = {sizeof sinkhorn, w->target, .streams = 4, .iterations = 1};
    return nib_sinkhorn_create(&sinkhorn, &w->sinkhorn);
}

nib_status workload_write_bundle(const workload *w, const char *folder) {
    nib_weights_desc gate_up = describe(w, NIB_HALVES_SPLIT), down = describe(w, NIB_HALVES_NONE);
    nib_options options = options_of(w, false), moe_options = options_of(w, true);
    NIB_TRY(nib_compile(&down, &options, -1, folder, NULL));
    return nib_moe_compile(&gate_up, &down, &top_1, &moe_options, -1, folder);
}

/* Each is an allocation of its exact size. */
typedef struct buffers {
    void *x, *ids, *y, *prepared, *workspace, *moe_workspace;
    size_t prepared_bytes, workspace_bytes, moe_workspace_bytes;
} buffers;

static nib_status allocate_buffers(const workload *w, buffers *b) {
    NIB_TRY(nib_workspace_size(w->op, w->tokens, &b->workspace_bytes));
    NIB_TRY(nib_moe_workspace_size(w->moe, w->tokens, &b->moe_workspace_bytes));
    if (w->quantizes)
        NIB_TRY(nib_prepared_size(w->op, w->tokens, &b->prepared_bytes));
    NIB_TRY(nib_alloc(w->target, w->tokens * SIZE * sizeof(uint16_t), &b->x));
    NIB_TRY(nib_alloc(w->target, w->tokens * sizeof(int32_t), &b->ids));
    NIB_TRY(nib_alloc(w->target, w->tokens * SIZE * sizeof(float), &b->y));
    NIB_TRY(nib_alloc(w->target, b->prepared_bytes, &b->prepared));
    NIB_TRY(nib_alloc(w->target, b->workspace_bytes, &b->workspace));
    NIB_TRY(nib_alloc(w->target, b->moe_workspace_bytes, &b->moe_workspace));
    for (int64_t i = 0; i < w->tokens * SIZE; i++) {
        ((uint16_t *)b->x)[i] = 0x3F80; /* 1 in BF16 */
        ((int32_t *)b->ids)[i / SIZE] = (int32_t)(i / SIZE % EXPERTS);
    }
    return NIB_OK;
}

/* Q8_1 rounds the scale of a block of ones to F16. */
static nib_status check_and_clear(const workload *w, float *y, float factor) {
    for (int64_t i = 0; w->target == NIB_CPU && i < w->tokens * SIZE; i++) {
        float expected = ldexpf(factor, (int)(i / SIZE % EXPERTS));
        if (!(fabsf(y[i] - expected) <= (w->acts == NIB_Q8_1 ? expected / 512 : 0)))
            return nib_set_error(NIB_ERROR_ARGUMENT, "y[%d] is %g, not %g", (int)i, y[i], expected);
        y[i] = NAN;
    }
    return NIB_OK;
}

static nib_status multiply(const workload *w, const buffers *b) {
    nib_matrix x = {sizeof x, {NIB_BF16}, .rows = w->tokens, .cols = SIZE, .data = b->x};
    nib_moe_args layer = {sizeof layer,
                          .x = &x,
                          .y = b->y,
                          .ids = b->ids,
                          .workspace = b->moe_workspace,
                          .workspace_bytes = b->moe_workspace_bytes};
    NIB_TRY(nib_moe_run(w->moe, &layer));
    NIB_TRY(check_and_clear(w, b->y, GATED));
    nib_run_args args = {sizeof args,
                         .m = w->tokens,
                         .x = &x,
                         .y = b->y,
                         .routing = b->ids,
                         .workspace = b->workspace,
                         .workspace_bytes = b->workspace_bytes};
    NIB_TRY(nib_run(w->op, &args));
    NIB_TRY(check_and_clear(w, b->y, 1));
    if (!w->quantizes)
        return NIB_OK;
    NIB_TRY(nib_quantize_prepared(w->quantizer, &x, args.m, b->prepared, b->prepared_bytes, NULL));
    args.x = NULL;
    args.prepared = b->prepared;
    NIB_TRY(nib_run(w->op, &args));
    NIB_TRY(check_and_clear(w, b->y, 1));
    if (!w->normalises)
        return NIB_OK;
    nib_norm_args norm = {sizeof norm,
                          w->tokens,
                          .residual = {b->x},
                          .image = b->prepared,
                          .image_bytes = b->prepared_bytes,
                          .workspace = b->moe_workspace,
                          .workspace_bytes = b->moe_workspace_bytes};
    NIB_TRY(nib_norm_run(w->norm, &norm));
    NIB_TRY(nib_run(w->op, &args));
    return check_and_clear(w, b->y, 1);
}

nib_status workload_run(const workload *w) {
    buffers b = {0};
    nib_status status = allocate_buffers(w, &b);
    long before = host_allocations_of_this_thread();
    if (status == NIB_OK)
        status = multiply(w, &b);
    if (host_allocations_of_this_thread() != before)
        status = nib_set_error(NIB_ERROR_ARGUMENT, "a run allocated");
    void *all[] = {b.x, b.ids, b.y, b.prepared, b.workspace, b.moe_workspace};
    for (int i = 0; i < NIB_COUNT(all); i++)
        nib_free(w->target, all[i]);
    return status;
}

void workload_unprepare(workload *w) {
    nib_sinkhorn_destroy(w->sinkhorn);
    nib_norm_destroy(w->norm);
    nib_quantizer_destroy(w->quantizer);
    nib_moe_destroy(w->moe);
    nib_op_destroy(w->op);
}

void workload_destroy(workload *w) {
    workload_unprepare(w);
    nib_weights_destroy(w->gate_up);
    nib_weights_destroy(w->down);
    for (int i = 0; i < NIB_COUNT(w->memory); i++)
        nib_free(w->target, w->memory[i]);
}
