/* A set of kernels that are compiled on every core, and checked by what ptxas reports. */
#ifndef NIB_TESTS_KERNEL_SET_H
#define NIB_TESTS_KERNEL_SET_H

#include "compiling.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include <xxhash.h>

#include "base/base.h"

enum { MAX_SPECS = 4096, MAX_WORKERS = 64, UNDEFINED = -1 };

static kernel_spec specs[MAX_SPECS];
static int spec_count;

static void add_spec(kernel_spec spec) {
    for (int i = 0; i < spec_count; i++)
        if (specs[i].target == spec.target && !strcmp(specs[i].source, spec.source) &&
            !strcmp(specs[i].defines, spec.defines))
            return;
    assert_true(spec_count < MAX_SPECS);
    specs[spec_count++] = spec;
}

static int defined(const kernel_spec *spec, const char *name) {
    size_t length = strlen(name);
    for (const char *at = spec->defines; (at = strstr(at, name)); at++)
        if ((at == spec->defines || at[-1] == ' ') && at[length] == '=')
            return (int)strtol(at + length + 1, NULL, 10);
    return UNDEFINED;
}

/* ---- A covering subset ----
 *
 * Each source is kept for each of its targets, and with each value of a macro that selects code
 * in that source. Decoders and epilogues are shared, so each is kept in any one fast main loop. */

static const struct {
    const char *name;
    bool shared;
} selectors[] = {
    {"OPERAND"},       {"GROUPED"},          {"X_GROUP_SCALES"}, {"W_FORMAT", true},
    {"W_ZEROS", true}, {"ACTIVATION", true}, {"OUT_TYPE", true}, {"RESIDUAL"},
    {"INDEXED"},       {"LATE_SCALES"},
};

enum { TRAITS = NIB_COUNT(selectors) + 1 };

static uint64_t trait_of(const char *scope, int index, int value) {
    return XXH3_64bits_withSeed(scope, strlen(scope), (uint64_t)value * TRAITS + index);
}

/* Each trait is a hash, or 0 if the kernel lacks it. */
static void list_traits(const kernel_spec *spec, uint64_t traits[TRAITS]) {
    bool fast_loop = defined(spec, "BLOCK_M") != UNDEFINED && !strstr(spec->source, "general");
    for (int t = 0; t < NIB_COUNT(selectors); t++) {
        int value = defined(spec, selectors[t].name);
        bool shared = selectors[t].shared, counts = value != UNDEFINED && (fast_loop || !shared);
        traits[t] = counts ? trait_of(shared ? "" : spec->source, t, value) : 0;
    }
    traits[TRAITS - 1] = trait_of(spec->source, TRAITS - 1, spec->target);
}

/* Takes the kernel with the most traits that are still missing, until none is. */
static void keep_covering_subset(void) {
    static uint64_t missing[MAX_SPECS][TRAITS];
    static bool kept[MAX_SPECS];
    for (int i = 0; i < spec_count; i++)
        list_traits(&specs[i], missing[i]);
    for (;;) {
        int best = 0, most = 0;
        for (int i = 0; i < spec_count; i++) {
            int count = 0;
            for (int t = 0; t < TRAITS; t++)
                count += missing[i][t] != 0;
            if (count > most)
                best = i, most = count;
        }
        if (most == 0)
            break;
        kept[best] = true;
        for (int t = 0; t < TRAITS; t++) {
            uint64_t met = missing[best][t];
            for (int i = 0; i < spec_count; i++)
                missing[i][t] = missing[i][t] == met ? 0 : missing[i][t];
        }
    }
    int all = spec_count;
    spec_count = 0;
    for (int i = 0; i < all; i++)
        if (kept[i])
            specs[spec_count++] = specs[i];
    char rest[64];
    snprintf(rest, sizeof rest, "%d of %d kernels", all - spec_count, all);
    report_skip(rest, SLOW);
}

/* A macro that was renamed would otherwise shrink the subset unnoticed. */
static void assert_selectors_exist(void) {
    for (int t = 0; t < NIB_COUNT(selectors); t++) {
        bool found = false;
        for (int i = 0; i < spec_count; i++)
            found |= defined(&specs[i], selectors[t].name) != UNDEFINED;
        if (!found)
            fail_msg("no kernel defines %s", selectors[t].name);
    }
}

/* ---- Compiling ---- */

static atomic_int next_spec, faults;

static const char *fault_in(const kernel_spec *spec, const char *log) {
    if (!strstr(log, " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"))
        return "a spill or a stack frame";
    if (strstr(log, "(C75") || strstr(log, "ptxas warning"))
        return "a serialised wgmma, or another complaint from ptxas";
    if (defined(spec, "CONSUMER_REGISTERS") == UNDEFINED)
        return NULL;
    /* A warpgroup that asks for more registers than the block was given waits for ever. */
    int threads = defined(spec, "THREADS");
    int wanted = (threads - 128) * defined(spec, "CONSUMER_REGISTERS") +
                 128 * defined(spec, "PRODUCER_REGISTERS");
    if (strtol(strstr(log, "Used ") + strlen("Used "), NULL, 10) * threads < wanted)
        return "too few registers to share out";
    return NULL;
}

static void *check_next_specs(void *unused) {
    for (int i = next_spec++; i < spec_count; i = next_spec++) {
        void *cubin = NULL;
        char *log = NULL;
        size_t bytes;
        const kernel_spec *spec = &specs[i];
        const char *fault = kernel_compile(spec, &cubin, &bytes, &log) == NIB_OK
                                ? fault_in(spec, log)
                                : nib_last_error();
        if (fault) {
            faults++;
            fprintf(stderr, "%s for sm%d with %s: %s\n%s\n", spec->source, spec->target,
                    spec->defines, fault, log && strstr(log, "ptxas") ? strstr(log, "ptxas") : "");
        }
        free(cubin);
        free(log);
    }
    return unused;
}

static void check_specs(void) {
    assert_true(spec_count > 0);
    pthread_t workers[MAX_WORKERS];
    int64_t count = min_i64(sysconf(_SC_NPROCESSORS_ONLN), MAX_WORKERS);
    for (int i = 0; i < count; i++)
        assert_int_equal(pthread_create(&workers[i], NULL, check_next_specs, NULL), 0);
    for (int i = 0; i < count; i++)
        pthread_join(workers[i], NULL);
    print_message("%d kernels\n", spec_count);
    assert_int_equal(faults, 0);
}

#endif
