/* nibble plan and nibble compile */
#include "output.h"

static nib_weights_desc describe_weights(const arguments *args) {
    nib_weights_desc desc = {.size = sizeof desc,
                             .weights = weights_option(args, NIB_FORMAT_NONE),
                             .acts = acts_option(args, NIB_FORMAT_NONE),
                             .experts = number_option(args, OPT_EXPERTS, 1, 1),
                             .n = number_option(args, OPT_N, 1, 0),
                             .k = number_option(args, OPT_K, 1, 0)};
    desc.target = target_option(args);
    return desc;
}

void plan_command(const arguments *args) {
    nib_weights_desc desc = describe_weights(args);
    nib_options options = plan_options(args);
    nib_plan plan = {.size = sizeof plan};
    check(nib_plan_for(&desc, &options, number_option(args, OPT_M, 0, 0), &plan));

    const struct {
        const char *name;
        int32_t value;
    } counts[] = {
        {"block_m", plan.block_m},       {"block_n", plan.block_n},
        {"block_k", plan.block_k},       {"stages", plan.stages},
        {"split_k", plan.split_k},       {"cluster_n", plan.cluster_n},
        {"threads", plan.threads},       {"ctas_per_sm", plan.ctas_per_sm},
        {"smem_bytes", plan.smem_bytes}, {"tmem_columns", plan.tmem_columns},
        {"range", plan.range},
    };
    if (args->values[OPT_JSON]) {
        json_t *object =
            json_pack("{s:s, s:s, s:b, s:f}", "kernel", nib_kernel_name(plan.kernel), "route",
                      plan.route, "input_pass", plan.input_pass, "estimated_us", plan.estimated_us);
        for (int i = 0; i < COUNT(counts); i++)
            json_object_set_new(object, counts[i].name, json_integer(counts[i].value));
        print_json(object);
        return;
    }
    printf("%-14s%s\n%-14s%s\n", "kernel", nib_kernel_name(plan.kernel), "route", plan.route);
    for (int i = 0; i < COUNT(counts); i++)
        printf("%-14s%d\n", counts[i].name, counts[i].value);
    printf("%-14s%s\n%-14s%.1f\n", "input_pass", plan.input_pass ? "yes" : "no", "estimated_us",
           plan.estimated_us);
}

void compile_command(const arguments *args) {
    nib_weights_desc desc = describe_weights(args);
    nib_options options = plan_options(args);
    int32_t m = number_option(args, OPT_M, 0, -1), files = 0;
    const char *folder = output_begin_folder(args->values[OPT_OUTPUT], true);
    progress(0, 1, "compiling");
    check(nib_compile(&desc, &options, m, folder, &files));
    print_line("%s: %d .cubin files for %s", args->values[OPT_OUTPUT], files,
               nib_target_name(desc.target));
    output_commit();
}
