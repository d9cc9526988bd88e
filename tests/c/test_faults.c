/* Each allocation and each CUDA call fails in turn. LeakSanitizer finds what is then left behind.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>
#include <jansson.h>

#include "base/base.h"
#include "support/fake_cuda.h"
#include "support/faults.h"
#include "support/models.h"
#include "support/scratch.h"
#include "support/workload.h"

/* The library may do without a thread, or memory for a cache. It may never ignore CUDA's error. */
static void fail_each_call(nib_status (*work)(const void *), const void *argument) {
    int refusals = 0;
    for (int call = 0;; call++) {
        fault_arm(call);
        nib_status status = work(argument);
        fault struck = fault_disarm();
        bool refused =
            struck && status == NIB_ERROR_MEMORY && strcasestr(nib_last_error(), "memory");
        if (!refused && (status != NIB_OK || struck == FAULT_CUDA))
            fail_msg("call %d: status %d, %s", call, status, status ? nib_last_error() : "ignored");
        assert_int_equal(fake_cuda_resources(), 0);
        refusals += refused;
        if (!struck)
            break;
    }
    assert_true(refusals > 0);
}

static nib_status run_steps(const void *argument) {
    workload w = *(const workload *)argument;
    nib_status status = workload_pack(&w);
    if (status == NIB_OK)
        status = workload_prepare(&w);
    if (status == NIB_OK)
        status = workload_run(&w);
    workload_destroy(&w);
    return status;
}

static void running_survives_every_fault(void **state) {
    (void)state;
    workload w;
    for (int i = 0; workload_case(i, &w); i++) {
        fake_cuda_start(w.target);
        assert_int_equal(run_steps(&w), NIB_OK); /* so that every attempt makes the same calls */
        fail_each_call(run_steps, &w);
    }
}

static nib_status run_cold(const void *argument) {
    fake_cuda_start(NIB_SM90);
    return run_steps(argument);
}

static void loading_kernels_survives_every_fault(void **state) {
    (void)state;
    fail_each_call(run_cold, &(workload){NIB_SM90, NIB_BF16, .tokens = 1});
}

static nib_status write_bundle(const void *desc) {
    nib_options options = {sizeof options, .kernel = NIB_KERNEL_GENERAL};
    nib_status status = nib_compile(desc, &options, 1, scratch_path(""), NULL);
    assert_int_equal(scratch_clear() > 0, status == NIB_OK);
    return status;
}

static void a_bundle_is_whole_or_absent(void **state) {
    (void)state;
    fake_cuda_start(NIB_SM90);
    nib_weights_desc desc = {sizeof desc, NIB_SM90, {NIB_MXFP4}, {NIB_MXFP8}, 1, 64, 64};
    fail_each_call(write_bundle, &desc);
}

static void a_bundle_holds_every_kernel_that_runs(void **state) {
    (void)state;
    workload w;
    for (int i = 0; workload_case(i, &w); i++) {
        if (w.target == NIB_CPU)
            continue;
        w.tokens = 40;
        w.normalises = false; /* a bundle holds no norm */
        fake_cuda_start(w.target);
        assert_int_equal(workload_write_bundle(&w, scratch_path("")), NIB_OK);
        fake_cuda_install_nvrtc(0, 0);
        assert_int_equal(run_steps(&w), NIB_ERROR_COMPILE);
        setenv("NIBBLE_CACHE_DIR", scratch_path(""), 1);
        if (run_steps(&w) != NIB_OK)
            fail_msg("%s: %s", nib_target_name(w.target), nib_last_error());
        scratch_clear();
    }
}

static void weights_on_another_gpu_are_refused(void **state) {
    (void)state;
    const char *reason = "the packed weights lie on device 80, but the current device is 90";
    workload w = {NIB_SM90, NIB_BF16, .tokens = 1};
    fake_cuda_start(w.target);
    assert_int_equal(workload_pack(&w), NIB_OK);
    fake_cuda_move_memory(NIB_SM80);
    assert_int_equal(workload_prepare(&w), NIB_ERROR_ARGUMENT);
    assert_string_equal(nib_last_error(), reason);
    workload_destroy(&w);
    w = (workload){NIB_SM90, NIB_BF16, .tokens = 1};
    assert_int_equal(workload_pack(&w), NIB_ERROR_ARGUMENT);
    assert_string_equal(nib_last_error(), reason);
    workload_destroy(&w);
}

typedef struct checkpoint {
    const char *path;
    uint64_t digest;
} checkpoint;

static nib_status read_digest(const char *path, uint64_t *digest) {
    nib_model *model;
    NIB_TRY(nib_model_open(path, &model));
    nib_status status = model_digest(model, digest);
    nib_model_close(model);
    return status;
}

static nib_status read_again(const void *argument) {
    const checkpoint *known = argument;
    uint64_t digest;
    NIB_TRY(read_digest(known->path, &digest));
    assert_int_equal(digest, known->digest);
    return NIB_OK;
}

/* Jansson 2.14 reads out of bounds if it cannot double its buffer for a token. */
static void *allocate_for_jansson(size_t bytes) {
    void *__real_malloc(size_t);
    return bytes >= 32 && __builtin_popcountll(bytes) == 1 ? __real_malloc(bytes) : malloc(bytes);
}

static void reading_survives_every_fault(void **state) {
    (void)state;
    json_set_alloc_funcs(allocate_for_jansson, free);
    for (int i = 0; i < 2; i++) {
        checkpoint known = {i ? put_split_gguf() : put_gptq_folder()};
        assert_string_equal(read_digest(known.path, &known.digest) ? nib_last_error() : "", "");
        fail_each_call(read_again, &known);
        scratch_clear();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(running_survives_every_fault),
        cmocka_unit_test(loading_kernels_survives_every_fault),
        cmocka_unit_test(a_bundle_is_whole_or_absent),
        cmocka_unit_test(a_bundle_holds_every_kernel_that_runs),
        cmocka_unit_test(weights_on_another_gpu_are_refused),
        cmocka_unit_test(reading_survives_every_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
