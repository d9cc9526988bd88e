/* Plans that were measured on this machine, a line each:
 *
 *     GPU; WEIGHTS x ACTS, n=4096 k=4096 experts=1 dense; m=64: wgmma/bf16 64x128x128 stages=4 ...
 *
 * An encoding is nib_encoding's fields in order. Lines hold no hash, so they outlast a release.
 * They are only appended, and the last whole one for a bucket counts, if it names a legal plan.
 */
#include "backend/shape.h"
#include "base/phrase.h"
#include "cuda/cache.h"
#include "cuda/op.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const char FILE_NAME[] = "tuned-plans.txt";

static phrase encoding_phrase(const nib_encoding *e) {
    return phrase_of("%s/%d/%d/%s/%u", format_get(e->format)->name, e->group, e->group_rows,
                     format_get(e->scale_type)->name, e->flags);
}

static phrase problem_phrase(const gpu *device, const nib_weights_desc *desc,
                             const nib_options *o) {
    return phrase_of("%s; %.40s x %.40s, n=%lld k=%lld experts=%d %s%s%s; m=", device->name,
                     encoding_phrase(&desc->weights).text, encoding_phrase(&desc->acts).text,
                     (long long)desc->n, (long long)desc->k, desc->experts, LAYOUT_NAMES[o->layout],
                     o->exact ? " exact" : "", o->batch_invariant ? " batch_invariant" : "");
}

static phrase plan_phrase(const nib_plan *plan) {
    return phrase_of(": %s/%.16s %dx%dx%d stages=%d split_k=%d cluster_n=%d;",
                     family_of(plan->kernel)->name, plan->route, plan->block_m, plan->block_n,
                     plan->block_k, plan->stages, plan->split_k, plan->cluster_n);
}

/* The plan that `text` starts by naming, or NULL. */
static const gemm_plan *named_plan(const gemm_problem *problem, const plan_list *list,
                                   const char *text) {
    for (int i = 0; i < list->count; i++) {
        nib_plan described;
        plan_describe(problem, &list->plans[i], &described);
        phrase name = plan_phrase(&described);
        if (strncmp(text, name.text, strlen(name.text)) == 0)
            return &list->plans[i];
    }
    return NULL;
}

static void find_recorded(const cuda_op *op, const nib_options *options, const plan_list *list,
                          const gemm_plan *tuned[BUCKETS]) {
    FILE *file = cache_open(FILE_NAME, "re");
    if (!file)
        return;
    phrase problem = problem_phrase(&op->device, &op->desc, options);
    struct {
        char text[96];
    } latest[BUCKETS] = {0};
    for (char line[2 * sizeof problem.text]; fgets(line, sizeof line, file);) {
        char *rest = strstr(line, problem.text);
        if (rest && strrchr(rest, ';') >= rest + strlen(problem.text)) {
            int bucket = bucket_of(strtoll(rest + strlen(problem.text), &rest, 10));
            snprintf(latest[bucket].text, sizeof latest[bucket].text, "%s", rest);
        }
    }
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        if (latest[bucket].text[0])
            tuned[bucket] = named_plan(&op->problem, list, latest[bucket].text);
    fclose(file);
}

/* Version 0.1 recorded a layer's gate_up as contiguous, so such lines serve where no indexed one
 * does. */
void tuned_plans_find(const cuda_op *op, const plan_list *list, const gemm_plan *tuned[BUCKETS]) {
    nib_options contiguous = op->options;
    contiguous.layout = NIB_CONTIGUOUS;
    if (op->options.layout == NIB_INDEXED)
        find_recorded(op, &contiguous, list, tuned);
    find_recorded(op, &op->options, list, tuned);
}

file_stamp tuned_plans_stamp(void) {
    FILE *file = cache_open(FILE_NAME, "re");
    struct stat info = {0};
    if (file) {
        fstat(fileno(file), &info);
        fclose(file);
    }
    return (file_stamp){(int64_t)info.st_dev, (int64_t)info.st_ino, info.st_size,
                        info.st_ctim.tv_sec * INT64_C(1000000000) + info.st_ctim.tv_nsec};
}

static nib_status check_listed(const nib_weights_desc *desc, const nib_options *options,
                               const nib_plan *plan) {
    gemm_problem problem = problem_of(desc, options, profile_of(desc->target));
    plan_list list;
    NIB_TRY(plans_list(&problem, &list));
    bool listed = family_of(plan->kernel) && named_plan(&problem, &list, plan_phrase(plan).text);
    free(list.plans);
    return listed ? NIB_OK
                  : BAD_ARGUMENT("plan is not one that nib_plan_list gives for these arguments");
}

nib_status cuda_plan_record(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            const nib_plan *plan) {
    gpu device;
    NIB_TRY(gpu_of_target(desc->target, &device));
    NIB_TRY(check_listed(desc, options, plan));
    FILE *file = cache_open(FILE_NAME, "ae");
    if (file)
        fprintf(file, "%s%lld%s\n", problem_phrase(&device, desc, options).text, (long long)m,
                plan_phrase(plan).text);
    if (!file || fclose(file) != 0)
        return nib_set_error(NIB_ERROR_FILE, "cannot write %s in the cache folder: %s", FILE_NAME,
                             strerror(errno));
    return NIB_OK;
}
