/* Threads that share handles. ThreadSanitizer finds the races that change no result. */
#include <limits.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

#include "cpu/cpu.h"
#include "support/fake_cuda.h"
#include "support/models.h"
#include "support/scratch.h"
#include "support/workload.h"

enum { THREADS = 4, ROUNDS = 3 };

static const char EARLIER[] = "an earlier failure";

typedef struct worker {
    nib_status (*work)(const void *shared);
    const void *shared;
    pthread_t thread;
    char failure[1024];
} worker;

/* Calls that succeed must leave the thread's message as it was. */
static void *repeat(void *argument) {
    worker *self = argument;
    nib_set_error(NIB_ERROR_FILE, "%s", EARLIER);
    for (int round = 0; round < ROUNDS; round++)
        if (self->work(self->shared) != NIB_OK || strcmp(nib_last_error(), EARLIER) != 0)
            snprintf(self->failure, sizeof self->failure, "message: %s", nib_last_error());
    return NULL;
}

static void run_together(nib_status (*work)(const void *shared), const void *shared) {
    worker workers[THREADS];
    for (worker *w = workers; w < workers + THREADS; w++) {
        *w = (worker){work, shared};
        assert_int_equal(pthread_create(&w->thread, NULL, repeat, w), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    for (int i = 0; i < THREADS; i++)
        assert_string_equal(workers[i].failure, "");
}

static nib_status run(const void *shared) { return workload_run(shared); }

static nib_status prepare_and_run(const void *shared) {
    workload own = *(const workload *)shared;
    nib_status status = workload_prepare(&own);
    if (status == NIB_OK)
        status = workload_run(&own);
    workload_unprepare(&own);
    return status;
}

static nib_status pack_and_run(const void *shared) {
    workload own = *(const workload *)shared;
    nib_status status = workload_pack(&own);
    if (status == NIB_OK)
        status = prepare_and_run(&own);
    workload_destroy(&own);
    return status;
}

static void threads_share_kernels_weights_and_operations(void **state) {
    (void)state;
    workload w;
    for (int i = 0; workload_case(i, &w); i++) {
        w.tokens = 10;
        fake_cuda_start(w.target);
        run_together(pack_and_run, &w);
        fake_cuda_start(w.target);
        assert_int_equal(workload_pack(&w), NIB_OK);
        run_together(prepare_and_run, &w);
        assert_int_equal(workload_prepare(&w), NIB_OK);
        run_together(run, &w);
        workload_destroy(&w);
    }
}

static void count_call(void *counts, int64_t index) { ((int *)counts)[index]++; }

static nib_status use_the_pool(const void *unused) {
    (void)unused;
    int counts[7] = {0};
    for (int call = 1; call <= 1000; call++) {
        nib_options options = {.cpu_threads = 2 + call % 3};
        cpu_parallel(&options, count_call, counts, NIB_COUNT(counts), 1e9);
        for (int i = 0; i < NIB_COUNT(counts); i++)
            if (counts[i] != call)
                return nib_set_error(NIB_ERROR_DEVICE, "a task did not run exactly once");
    }
    return NIB_OK;
}

static void threads_share_the_pool(void **state) {
    (void)state;
    run_together(use_the_pool, NULL);
}

static void put_text(const char *name, const char *text) {
    put_file(name, (const uint8_t *)text, strlen(text));
}

static int quota_of(const char *groups) {
    char file[PATH_MAX];
    put_text("groups", groups);
    snprintf(file, sizeof file, "%s", scratch_path("groups"));
    return cpu_quota(file, scratch_path(""));
}

static void threads_keep_to_a_containers_quota(void **state) {
    (void)state;
    assert_int_equal(cpu_quota(scratch_path("absent"), ""), INT_MAX);
    assert_int_equal(mkdir(scratch_path("cpu"), 0700), 0);
    put_text("cpu/cpu.max", "max 100000\n");
    assert_int_equal(quota_of("0::/cpu\n"), INT_MAX);
    put_text("cpu.max", "250000 100000\n");
    assert_int_equal(quota_of("0::/\n"), 3);
    assert_int_equal(quota_of("0::/cpu/not/mounted\n"), 3);
    put_text("cpu/cpu.max", "1000 100000\n");
    assert_int_equal(quota_of("0::/cpu\n"), 1);

    put_text("cpu/cpu.cfs_period_us", "50000\n");
    put_text("cpu/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(quota_of("4:cpu,cpuacct:/\n"), INT_MAX);
    put_text("cpu/cpu.cfs_quota_us", "400000\n");
    assert_int_equal(quota_of("5:cpuset:/\nnonsense\n"), INT_MAX);
    assert_int_equal(quota_of("5:cpuset:/\n4:cpuacct,cpu:/docker/abc\n"), 8);
    const char *inside[] = {"cpu/cpu.max", "cpu/cpu.cfs_period_us", "cpu/cpu.cfs_quota_us", "cpu"};
    for (int i = 0; i < NIB_COUNT(inside); i++)
        assert_int_equal(remove(scratch_path(inside[i])), 0);
    scratch_clear();
}

static uint64_t first_digest;

static nib_status read_again(const void *model) {
    uint64_t digest;
    NIB_TRY(model_digest(model, &digest));
    nib_set_error(NIB_ERROR_FILE, "%s", EARLIER); /* the digest reads until a call fails */
    NIB_TRY(nib_tensor_evict(model, 0));
    return digest == first_digest ? NIB_OK : nib_set_error(NIB_ERROR_FILE, "the values differ");
}

static void threads_share_a_model(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++) {
        nib_model *model;
        assert_int_equal(nib_model_open(i ? put_split_gguf() : put_gptq_folder(), &model), NIB_OK);
        assert_int_equal(model_digest(model, &first_digest), NIB_OK);
        run_together(read_again, model);
        nib_model_close(model);
        scratch_clear();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_share_kernels_weights_and_operations),
        cmocka_unit_test(threads_share_the_pool),
        cmocka_unit_test(threads_keep_to_a_containers_quota),
        cmocka_unit_test(threads_share_a_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
