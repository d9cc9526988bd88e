/* The API layer: refusals and their messages, struct sizes, lifetimes and ranges. */
#include "api/handles.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { N = 6, K = 64, EXPERTS = 2, NARROW_RANGE = 10 };

#define SUCCEEDS(call) assert_string_equal((call) == NIB_OK ? "" : nib_last_error(), "")

#define FAILS(call, status, words)                                                                 \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        assert_string_equal(strstr(nib_last_error(), words) ? (words) : nib_last_error(), words);  \
    } while (0)

/* Makes one change to a copy of `original`, which `call` must then refuse. */
#define REFUSES(original, change, call, words)                                                     \
    do {                                                                                           \
        __typeof__(original) saved = (original);                                                   \
        (original).change;                                                                         \
        FAILS(call, NIB_ERROR_ARGUMENT, words);                                                    \
        (original) = saved;                                                                        \
    } while (0)

/* Two experts of MXFP4 ones, and a row of F32 ones that the operation quantises to MXFP8. */
typedef struct layer {
    _Alignas(16) char memory[2048], workspace[2048];
    uint8_t codes[N][K / 2], scales[N][K / 32];
    float input[K], y[N];
    nib_weights_desc desc;
    nib_options options;
    nib_matrix w, x;
    nib_run_args args;
    nib_weights *weights;
    nib_op *op;
} layer;

static int create_layer(void **state) {
    layer *l = *state = calloc(1, sizeof *l);
    memset(l->codes, 0x22, sizeof l->codes);
    memset(l->scales, 127, sizeof l->scales);
    for (int k = 0; k < K; k++)
        l->input[k] = 1;
    l->desc = (nib_weights_desc){sizeof l->desc, NIB_CPU, {NIB_MXFP4}, {NIB_MXFP8}, EXPERTS, N, K};
    l->options = (nib_options){sizeof l->options, .out_type = NIB_F32, .max_m = 100};
    l->w = (nib_matrix){sizeof l->w, {NIB_MXFP4},      .rows = N,
                        .cols = K,   .data = l->codes, .scales = l->scales};
    l->x = (nib_matrix){sizeof l->x, {NIB_F32}, .rows = 1, .cols = K, .data = l->input};
    l->args = (nib_run_args){sizeof l->args,
                             .m = 1,
                             .x = &l->x,
                             .y = l->y,
                             .workspace = l->workspace,
                             .workspace_bytes = sizeof l->workspace};
    SUCCEEDS(nib_weights_create(&l->desc, l->memory, sizeof l->memory, &l->weights));
    for (int expert = 0; expert < EXPERTS; expert++)
        SUCCEEDS(nib_pack(l->weights, expert, &l->w, NULL, NULL));
    SUCCEEDS(nib_prepare(l->weights, &l->options, &l->op));
    return 0;
}

static int destroy_layer(void **state) {
    layer *l = *state;
    nib_op_destroy(l->op);
    nib_weights_destroy(l->weights);
    free(l);
    return 0;
}

static void expect_output(layer *l, const nib_op *op, int value) {
    memset(l->y, 0xFF, sizeof l->y);
    SUCCEEDS(nib_run(op, &l->args));
    for (int n = 0; n < N; n++)
        assert_true(l->y[n] == (float)value);
}

static void names_round_trip(void **state) {
    (void)state;
    for (nib_format format = NIB_F32, parsed; format_get(format); format++) {
        SUCCEEDS(nib_format_parse(nib_format_name(format), &parsed));
        assert_int_equal(parsed, format);
    }
    nib_target target;
    SUCCEEDS(nib_target_parse("sm121", &target));
    assert_int_equal(target, NIB_SM121);
    FAILS(nib_target_parse("sm91", &target), NIB_ERROR_ARGUMENT,
          "\"sm91\"; it must be one of cpu,");
    assert_null(nib_target_name(91));
    assert_null(nib_format_name(NIB_FORMAT_NONE));
    assert_null(nib_layout_name(-1));
}

static void refusals_of_pairs_give_reasons(void **state) {
    layer *l = *state;
    SUCCEEDS(nib_supports(NIB_SM75, NIB_INT3, NIB_NVFP4, NIB_MASKED));
    FAILS(nib_supports(NIB_CPU, NIB_MXFP4, NIB_NVFP4, NIB_DENSE), NIB_ERROR_UNSUPPORTED,
          "scale blocks differ");
    FAILS(nib_supports(NIB_CPU, NIB_FP8, NIB_INT8, NIB_DENSE), NIB_ERROR_UNSUPPORTED,
          "they take bf16, f16, fp8");
    SUCCEEDS(nib_supports(NIB_SM61, NIB_INT8, NIB_INT8, NIB_DENSE));
    size_t bytes;
    l->desc.weights = (nib_encoding){NIB_INT2, .group = 32};
    l->desc.acts = (nib_encoding){NIB_MXFP4};
    FAILS(nib_packed_size(&l->desc, &bytes), NIB_ERROR_UNSUPPORTED, "only with group 0");
    l->desc.weights = l->desc.acts = (nib_encoding){NIB_INT4, .group = 128};
    FAILS(nib_packed_size(&l->desc, &bytes), NIB_ERROR_UNSUPPORTED, "desc->acts is int4 with");
}

/* The planner rejects many plans on its way to one, and none of that may show. */
static void check_pair(nib_target target, nib_format weights, nib_format acts, nib_layout layout) {
    nib_weights_desc desc = {sizeof desc, target, {weights}, {acts}, layout ? 4 : 1, 256, 512};
    nib_status supported = nib_supports(target, weights, acts, layout);
    nib_set_error(NIB_ERROR_FILE, "an earlier failure");
    nib_status planned = nib_plan_for(&desc, &(nib_options){sizeof(nib_options), .layout = layout},
                                      9, &(nib_plan){sizeof(nib_plan)});
    if (planned != supported || (!planned && strcmp(nib_last_error(), "an earlier failure") != 0))
        fail_msg("%s x %s, %s on %s: %s", nib_format_name(weights), nib_format_name(acts),
                 nib_layout_name(layout), nib_target_name(target), nib_last_error());
}

static void a_plan_exists_exactly_where_a_pair_is_supported(void **state) {
    (void)state;
    for (nib_target target = NIB_CPU; target < 1000; target++)
        for (nib_layout layout = NIB_DENSE; nib_target_name(target) && nib_layout_name(layout);
             layout++)
            for (nib_format weights = NIB_F32; nib_format_name(weights); weights++)
                for (nib_format acts = NIB_F32; nib_format_name(acts); acts++)
                    check_pair(target, weights, acts, layout);
}

static void bad_descriptors_are_named(void **state) {
    layer *l = *state;
    nib_plan plan = {sizeof plan};
#define PLAN nib_plan_for(&l->desc, &l->options, 1, &plan)
    REFUSES(l->desc, k = 48, PLAN, "desc->k is 48; K must be a multiple of 32");
    REFUSES(l->desc, k = 0, PLAN, "desc->k is 0; it must be from 1");
    REFUSES(l->desc, n = INT64_MAX, PLAN, "desc->n is 9223372036854775807");
    REFUSES(l->desc, experts = 1025, PLAN, "desc->experts is 1025; it must be from 0 to 1024");
    REFUSES(l->desc, target = 7, PLAN, "desc->target is 7");
    REFUSES(l->desc, weights.format = 0, PLAN, "desc->weights.format is 0");
    REFUSES(l->desc, weights.group = 64, PLAN, "group is 64; mxfp4 fixes it at 32");
    REFUSES(l->desc, weights.group_rows = 128, PLAN, "group_rows is 128");
    REFUSES(l->desc, weights.flags = 1, PLAN, "only integer formats");
    REFUSES(l->desc, halves = NIB_HALVES_SPLIT, PLAN, "activation is none and halves is split");
    REFUSES(l->options, activation = NIB_ACT_SWIGLU, PLAN, "swiglu and halves is none");
    REFUSES(l->options, activation_limit = 10, PLAN, "for none they must be 0, as it is not gated");
    REFUSES(l->options, out_type = NIB_FP8, PLAN, "out_type is 7 (fp8)");
    REFUSES(l->options, range = 256, PLAN, "options->range is 256");
    l->options.split_k = 2;
    FAILS(PLAN, NIB_ERROR_UNSUPPORTED, "options->split_k is 2");
    l->desc.n = l->desc.k = 1 << 30;
    FAILS(PLAN, NIB_ERROR_ARGUMENT, "at most 2^48");
}

static void bad_sources_are_named(void **state) {
    layer *l = *state;
    const int64_t too_few[] = {N - 1};
#define PACK nib_pack(l->weights, 0, &l->w, NULL, NULL)
    REFUSES(l->w, rows = N + 1, PACK, "source->rows is 7; it must be 6");
    REFUSES(l->w, scales = NULL, PACK, "source->scales is NULL");
    REFUSES(l->w, data_stride = 31, PACK, "data_stride is 31; it must be at least one row, 32");
    REFUSES(l->w, scale_stride = INT64_MAX, PACK, "at most 2^48 bytes");
    REFUSES(l->w, encoding.format = NIB_MXFP8, PACK, "source is mxfp8; it must be mxfp4");
    REFUSES(l->w, zero_points = (int16_t *)l->y, PACK, "zero_points is given");
    REFUSES(l->w, slices = 4, PACK, "must divide the 6 rows");
    REFUSES(l->w, slice_rows = too_few, PACK, "slice_rows, summed, is 5; it must be 6");
    FAILS(nib_pack(l->weights, 2, &l->w, NULL, NULL), NIB_ERROR_ARGUMENT, "expert is 2");
    FAILS(nib_unpack(l->weights, 0, &l->w, NULL), NIB_ERROR_ARGUMENT, "to->row_scales is NULL");
    expect_output(l, l->op, K);

    nib_weights *empty;
    nib_op *op;
    FAILS(nib_weights_create(&l->desc, l->memory, 16, &empty), NIB_ERROR_ARGUMENT, "bytes is 16");
    FAILS(nib_weights_create(&l->desc, l->memory + 8, 2000, &empty), NIB_ERROR_ARGUMENT, "aligned");
    SUCCEEDS(nib_weights_create(&l->desc, l->memory, sizeof l->memory, &empty));
    SUCCEEDS(nib_pack(empty, 0, &l->w, NULL, NULL));
    FAILS(nib_prepare(empty, NULL, &op), NIB_ERROR_ARGUMENT, "expert 1 of weights is not packed");
    assert_null(op);
    nib_weights_destroy(empty);
}

static void bad_runs_are_named(void **state) {
    layer *l = *state;
#define RUN nib_run(l->op, &l->args)
    REFUSES(l->args, m = -1, RUN, "m is -1");
    REFUSES(l->args, m = 101, RUN, "at most options->max_m, 100");
    REFUSES(l->args, m = 2, RUN, "x->rows is 1; it must be 2");
    REFUSES(l->args, x = NULL, RUN, "are both NULL");
    REFUSES(l->args, prepared = l->workspace, RUN, "are both given");
    REFUSES(l->args, y = NULL, RUN, "args->y is NULL");
    REFUSES(l->args, y_stride = 4, RUN, "args->y_stride is 4");
    REFUSES(l->args, residual = l->y, RUN, "prepared with options->adds_residual");
    REFUSES(l->args, bias_type = NIB_INT8, RUN, "args->bias_type is 11 (int8)");
    REFUSES(l->args, routing = l->y, RUN, "in the dense layout");
    REFUSES(l->args, top_k = 2, RUN, "args->top_k is 2");
    REFUSES(l->args, workspace_bytes = 1, RUN, "args->workspace_bytes is 1; it must be at least");
    REFUSES(l->args, workspace = l->workspace + 4, RUN, "aligned to 16 bytes");
    REFUSES(l->x, cols = 32, RUN, "x->cols is 32; it must be 64");
    REFUSES(l->x, encoding.format = NIB_FP8, RUN, "x is fp8; it must be mxfp8");
    REFUSES(l->x, tensor_scales = l->input, RUN, "has no outer scale");
    FAILS(nib_run(NULL, &l->args), NIB_ERROR_ARGUMENT, "op is NULL");
    FAILS(nib_run(l->op, NULL), NIB_ERROR_ARGUMENT, "args is NULL");
    expect_output(l, l->op, K);
}

/* tests/python/test_overlap.py has the calls that the binding can make. */
static void outputs_over_their_inputs_are_named(void **state) {
    layer *l = *state;
    FAILS(nib_dequantize(&l->x, l->input + 1), NIB_ERROR_ARGUMENT, "values overlaps matrix->data");
    l->w.row_scales = l->y;
#define UNPACK nib_unpack(l->weights, 0, &l->w, NULL)
    REFUSES(l->w, data = l->memory + 1024, UNPACK, "to->data overlaps the packed weights");
    REFUSES(l->w, scales = l->codes[N - 1], UNPACK, "to->data overlaps to->scales");
    FAILS(nib_copy(NIB_SM90, l->input, l->input + 1, 5), NIB_ERROR_ARGUMENT, "to overlaps from");

    nib_quantizer *quantizer;
    nib_quantizer_desc desc = {sizeof desc, NIB_CPU, l->desc.acts, .consumer = l->op};
    SUCCEEDS(nib_quantizer_create(&desc, &quantizer));
    l->x.data = l->workspace;
    FAILS(nib_quantize_prepared(quantizer, &l->x, 1, l->workspace + 240, 1024, NULL),
          NIB_ERROR_ARGUMENT, "prepared overlaps x->data");
    nib_quantizer_destroy(quantizer);
    desc = (nib_quantizer_desc){sizeof desc, NIB_CPU, {NIB_Q8_1}, .mmq = NIB_MMQ_D4};
    SUCCEEDS(nib_quantizer_create(&desc, &quantizer));
    FAILS(nib_quantize_mmq(quantizer, &l->x, 1, l->workspace + 240, 1024, NULL), NIB_ERROR_ARGUMENT,
          "image overlaps x->data");
    nib_quantizer_destroy(quantizer);
}

static void empty_work_needs_no_arrays(void **state) {
    layer *l = *state;
    SUCCEEDS(nib_run(l->op, &(nib_run_args){sizeof(nib_run_args)}));
    nib_weights *weights;
    nib_op *op;
    nib_plan plan = {sizeof plan};
    l->desc.n = l->w.rows = 0;
    l->desc.experts = 1;
    l->args.y = NULL;
    SUCCEEDS(nib_weights_create(&l->desc, NULL, 0, &weights));
    SUCCEEDS(nib_pack(weights, 0, &l->w, NULL, NULL));
    SUCCEEDS(nib_prepare(weights, NULL, &op));
    SUCCEEDS(nib_op_plan(op, 0, 0, &plan));
    SUCCEEDS(nib_run(op, &l->args));
    nib_op_destroy(op);
    nib_weights_destroy(weights);
}

static void structs_may_grow(void **state) {
    layer *l = *state;
    struct {
        nib_options known;
        int64_t added;
    } options = {l->options};
    struct {
        nib_plan known;
        int64_t added;
    } plans[2] = {{{sizeof plans[0]}, -1}, {{0}, -1}};
    options.known.size = sizeof options;
    int32_t count;
#define LIST nib_plan_list(&l->desc, &options.known, 1, &plans[0].known, 2, &count)
    SUCCEEDS(LIST);
    assert_int_equal(count, 1);
    assert_int_equal(plans[0].known.size, sizeof plans[0]);
    assert_int_equal(plans[0].known.kernel, NIB_KERNEL_CPU);
    assert_int_equal(plans[0].added, 0);
    assert_int_equal(plans[1].added, -1);

    REFUSES(l->desc, size = 0, LIST, "desc->size is 0");
    REFUSES(l->desc, size = sizeof(void *), LIST, "desc->size is 8");
    REFUSES(plans[0], known.size = SIZE_MAX, LIST, "plans->size is");
    options.added = 1;
    FAILS(LIST, NIB_ERROR_UNSUPPORTED, "knows only the first");
}

static void handles_keep_what_they_need(void **state) {
    layer *l = *state;
    nib_quantizer *quantizer;
    nib_op *other;
    nib_quantizer_desc desc = {sizeof desc, NIB_CPU, l->desc.acts, .consumer = l->op};
    REFUSES(desc, to.format = NIB_MXFP4, nib_quantizer_create(&desc, &quantizer), "must be mxfp8");
    SUCCEEDS(nib_quantizer_create(&desc, &quantizer));
    SUCCEEDS(nib_prepare(l->weights, &l->options, &other));
    nib_weights_destroy(l->weights);
    nib_op_destroy(l->op);
    l->weights = NULL;
    l->op = other;
    assert_int_equal(other->weights->references, 2);

    _Alignas(16) char prepared[256];
    FAILS(nib_quantize_prepared(quantizer, &l->x, 1, prepared, 8, NULL), NIB_ERROR_ARGUMENT,
          "bytes is 8");
    SUCCEEDS(nib_quantize_prepared(quantizer, &l->x, 1, prepared, sizeof prepared, NULL));
    nib_quantizer_destroy(quantizer);
    assert_int_equal(other->weights->references, 1);
    l->args.x = NULL;
    l->args.prepared = prepared;
    expect_output(l, other, K);
}

/* The CPU holds any range. This one holds only what it must, as a GPU's routes do. */
static nib_status prepare_narrowly(const nib_weights_desc *desc, const nib_options *options,
                                   const void *packed, void **op, int32_t *limit) {
    NIB_TRY(cpu_backend.prepare(desc, options, packed, op, limit));
    *limit = (int32_t)max_i64(options->range, NARROW_RANGE);
    return NIB_OK;
}

static void live_operations_limit_the_range(void **state) {
    layer *l = *state;
    static backend narrow_backend;
    narrow_backend = cpu_backend;
    narrow_backend.prepare = prepare_narrowly;
    l->weights->backend = &narrow_backend;
    nib_op *narrow;
    SUCCEEDS(nib_prepare(l->weights, &l->options, &narrow));

    int32_t range;
    for (int n = 0; n < N; n++)
        l->scales[n][1] = 127 + NARROW_RANGE + 1;
    FAILS(nib_pack(l->weights, 0, &l->w, NULL, &range), NIB_ERROR_RANGE,
          "expert 0 needs a range of 11, but a prepared operation holds only 10");
    assert_int_equal(range, NARROW_RANGE + 1);
    expect_output(l, narrow, K);

    nib_op_destroy(narrow);
    SUCCEEDS(nib_pack(l->weights, 0, &l->w, NULL, NULL));
    expect_output(l, l->op, 32 + (32 << (NARROW_RANGE + 1)));
    SUCCEEDS(nib_prepare(l->weights, &l->options, &narrow));
    assert_int_equal(narrow->limit, NARROW_RANGE + 1);
    nib_op_destroy(narrow);

    /* A block of zeros has no magnitude, whatever its scale. */
    for (int n = 0; n < N; n++)
        memset(l->codes[n], 0x80, 16);
    SUCCEEDS(nib_pack(l->weights, 0, &l->w, NULL, &range));
    assert_int_equal(range, 0);
}

static void *fail_elsewhere(void *unused) {
    nib_set_error(NIB_ERROR_FILE, "another thread's");
    return unused;
}

static void each_thread_has_its_own_message(void **state) {
    (void)state;
    nib_set_error(NIB_ERROR_FILE, "cause");
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, fail_elsewhere, NULL), 0);
    pthread_join(thread, NULL);
    FAILS(nib_set_error(NIB_ERROR_FILE, "file: %s", nib_last_error()), NIB_ERROR_FILE,
          "file: cause");
}

static void run_backwards(void *calls, void (*task)(void *, int64_t), void *argument,
                          int64_t count) {
    ++*(int *)calls;
    while (count--)
        task(argument, count);
}

static void the_caller_may_supply_threads(void **state) {
    layer *l = *state;
    int calls = 0;
    nib_op *op;
    l->options.parallel_for = run_backwards;
    l->options.parallel_context = &calls;
    SUCCEEDS(nib_prepare(l->weights, &l->options, &op));
    expect_output(l, op, K);
    assert_int_equal(calls, 3); /* to quantise, to convert, then to multiply */
    nib_op_destroy(op);
}

static atomic_bool packing_has_begun;

/* It dawdles over a slice that is wrong. */
static nib_status pack_slowly(const nib_weights_desc *desc, const pack_job *jobs, int32_t count,
                              void *stream) {
    memset(jobs->slice, 0, cpu_backend.slice_bytes(desc));
    packing_has_begun = true;
    usleep(50000);
    return cpu_backend.pack(desc, jobs, count, stream);
}

static void *repack(void *argument) {
    layer *l = argument;
    return nib_pack(l->weights, 0, &l->w, NULL, NULL) ? l : NULL;
}

static bool child_can_use(layer *l) {
    nib_op *op = NULL;
    alarm(20);
    l->weights->backend = &cpu_backend;
    bool good = !nib_run(l->op, &l->args) && l->y[0] == K && !repack(l) &&
                !nib_prepare(l->weights, &l->options, &op);
    nib_op_destroy(op);
    nib_op_destroy(l->op);
    return good;
}

static void a_child_forked_during_a_repack_has_whole_weights(void **state) {
    layer *l = *state;
    static backend slow_backend;
    slow_backend = cpu_backend;
    slow_backend.pack = pack_slowly;
    l->weights->backend = &slow_backend;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, repack, l), 0);
    while (!packing_has_begun)
        usleep(100);
    pid_t child = fork();
    if (!child)
        _exit(!child_can_use(l));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    pthread_join(thread, NULL);
    assert_int_equal(status, 0);
}

#define WITH_LAYER(test) cmocka_unit_test_setup_teardown(test, create_layer, destroy_layer)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_round_trip),
        cmocka_unit_test(each_thread_has_its_own_message),
        cmocka_unit_test(a_plan_exists_exactly_where_a_pair_is_supported),
        WITH_LAYER(refusals_of_pairs_give_reasons),
        WITH_LAYER(bad_descriptors_are_named),
        WITH_LAYER(bad_sources_are_named),
        WITH_LAYER(bad_runs_are_named),
        WITH_LAYER(outputs_over_their_inputs_are_named),
        WITH_LAYER(empty_work_needs_no_arrays),
        WITH_LAYER(structs_may_grow),
        WITH_LAYER(handles_keep_what_they_need),
        WITH_LAYER(live_operations_limit_the_range),
        WITH_LAYER(the_caller_may_supply_threads),
        WITH_LAYER(a_child_forked_during_a_repack_has_whole_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
