/* What a model of many layers costs to load: waits while packing, and planning while preparing. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/base.h"
#include "support/fake_cuda.h"
#include "support/faults.h"
#include "support/scratch.h"

enum { EXPERTS = 100, SIZE = 256 }; /* more experts than a page has mailboxes */

static _Alignas(16) uint8_t codes[SIZE][SIZE / 2], scales[SIZE][SIZE / 32];
static const nib_matrix source = {sizeof source, {NIB_MXFP4},   .rows = SIZE,
                                  .cols = SIZE,  .data = codes, .scales = scales};

typedef struct layer {
    nib_weights_desc desc;
    void *memory;
    nib_weights *weights;
} layer;

static nib_status pack_all(const void *argument) {
    const nib_matrix *sources[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++)
        sources[expert] = &source;
    return nib_pack_experts(((const layer *)argument)->weights, sources, NULL, NULL);
}

static layer packed_layer(int32_t experts) {
    layer l = {{sizeof l.desc, NIB_SM90, {NIB_MXFP4}, {NIB_F16}, experts, SIZE, SIZE}};
    size_t bytes;
    assert_int_equal(nib_packed_size(&l.desc, &bytes), NIB_OK);
    assert_int_equal(nib_alloc(NIB_SM90, bytes, &l.memory), NIB_OK);
    assert_int_equal(nib_weights_create(&l.desc, l.memory, bytes, &l.weights), NIB_OK);
    assert_int_equal(pack_all(&l), NIB_OK);
    return l;
}

static void destroy(layer l) {
    nib_weights_destroy(l.weights);
    nib_free(NIB_SM90, l.memory);
}

static void many_experts_are_packed_with_two_waits(void **state) {
    (void)state;
    fake_cuda_start(NIB_SM90);
    int before = fake_cuda_waits();
    destroy(packed_layer(EXPERTS));
    assert_int_equal(fake_cuda_waits() - before, 2);
}

static void packing_many_experts_reports_every_fault(void **state) {
    (void)state;
    fake_cuda_start(NIB_SM90);
    layer l = packed_layer(3);
    for (int call = 0, struck = true; struck; call++) {
        fault_arm(call);
        nib_status status = pack_all(&l);
        struck = fault_disarm() != FAULT_NONE;
        assert_int_equal(status, struck ? NIB_ERROR_MEMORY : NIB_OK);
    }
    destroy(l);
}

/* Planning allocates its lists, so their absence shows that there was none. */
static nib_plan prepared_plan(const layer *l, int32_t range, long *allocations) {
    nib_options options = {sizeof options, .range = range, .max_m = 16};
    nib_plan plan = {sizeof plan};
    nib_op *op;
    long before = host_allocations_of_this_thread();
    assert_int_equal(nib_prepare(l->weights, &options, &op), NIB_OK);
    *allocations = host_allocations_of_this_thread() - before;
    assert_int_equal(nib_op_plan(op, 16, 0, &plan), NIB_OK);
    nib_op_destroy(op);
    return plan;
}

static void a_known_shape_is_not_planned_again(void **state) {
    (void)state;
    enum { OF_THE_OPERATION = 3 }; /* its two structs, and the list of its kernels */
    fake_cuda_start(NIB_SM90);
    layer first = packed_layer(1), second = packed_layer(1);
    long allocations;
    nib_plan plan = prepared_plan(&first, 0, &allocations);
    assert_true(allocations > OF_THE_OPERATION);
    nib_plan again = prepared_plan(&second, plan.range, &allocations);
    assert_int_equal(allocations, OF_THE_OPERATION);
    assert_true(again.kernel == plan.kernel && again.estimated_us == plan.estimated_us);
    assert_true(prepared_plan(&second, plan.range + 1, &allocations).range > plan.range);
    destroy(first);
    destroy(second);
}

static void a_known_shape_follows_a_new_record(void **state) {
    (void)state;
    fake_cuda_start(NIB_SM90);
    setenv("NIBBLE_CACHE_DIR", scratch_path(""), 1);
    layer l = packed_layer(1);
    long allocations;
    assert_false(prepared_plan(&l, 0, &allocations).tuned);
    nib_plan plans[3] = {{sizeof *plans}};
    int32_t count;
    assert_int_equal(nib_plan_list(&l.desc, NULL, 16, plans, 3, &count), NIB_OK);
    for (const nib_plan *recorded = plans + 1; recorded < plans + 3; recorded++) {
        assert_int_equal(nib_plan_record(&l.desc, NULL, 16, recorded), NIB_OK);
        nib_plan taken = prepared_plan(&l, 0, &allocations);
        assert_true(taken.tuned);
        assert_memory_equal(&taken.block_m, &recorded->block_m,
                            offsetof(nib_plan, threads) - offsetof(nib_plan, block_m));
    }
    destroy(l);
    scratch_clear();
}

/* Fewer rows may split K further, and a caller sizes one workspace for its largest run. */
static void the_workspace_never_shrinks_as_rows_are_added(void **state) {
    (void)state;
    fake_cuda_start(NIB_SM80);
    layer l = {{sizeof l.desc, NIB_SM80, {NIB_INT4}, {NIB_BF16}, 1, 512, 7168}};
    size_t bytes, before = 1;
    nib_op *op;
    assert_int_equal(nib_packed_size(&l.desc, &bytes), NIB_OK);
    assert_int_equal(nib_alloc(NIB_SM80, bytes, &l.memory), NIB_OK);
    assert_int_equal(nib_weights_create(&l.desc, l.memory, bytes, &l.weights), NIB_OK);
    static _Alignas(16) uint8_t zeros[512][7168 / 2];
    nib_matrix matrix = {sizeof matrix, {NIB_INT4}, .rows = 512, .cols = 7168, .data = zeros};
    assert_int_equal(nib_pack(l.weights, 0, &matrix, NULL, NULL), NIB_OK);
    assert_int_equal(nib_prepare(l.weights, NULL, &op), NIB_OK);
    for (int64_t m = 1; m < 1 << 20; m += 1 + m / 256, before = bytes) {
        nib_plan plan = {sizeof plan};
        assert_int_equal(nib_workspace_size(op, m, &bytes), NIB_OK);
        assert_int_equal(nib_op_plan(op, m, 0, &plan), NIB_OK);
        assert_true(bytes >= before);
        assert_true(plan.split_k == 1 || (int64_t)bytes >= plan.split_k * m * 512 * 4);
    }
    assert_true(bytes < 64 << 20);
    nib_op_destroy(op);
    destroy(l);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_experts_are_packed_with_two_waits),
        cmocka_unit_test(packing_many_experts_reports_every_fault),
        cmocka_unit_test(a_known_shape_is_not_planned_again),
        cmocka_unit_test(a_known_shape_follows_a_new_record),
        cmocka_unit_test(the_workspace_never_shrinks_as_rows_are_added),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
