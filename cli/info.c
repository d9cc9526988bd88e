/* nibble info */
#include "cli.h"

enum { TARGET_LIMIT = 256 }; /* above every target */

/* Weight format to the list of activation formats. */
static json_t *supported_pairs(nib_target target) {
    json_t *pairs = json_object();
    for (nib_format weights = NIB_F32; nib_format_name(weights); weights++) {
        json_t *list = json_array();
        for (nib_format acts = NIB_F32; nib_format_name(acts); acts++)
            if (nib_supports(target, weights, acts, NIB_DENSE) == NIB_OK)
                json_array_append_new(list, json_string(nib_format_name(acts)));
        if (json_array_size(list))
            json_object_set(pairs, nib_format_name(weights), list);
        json_decref(list);
    }
    return pairs;
}

static json_t *describe_cpu(void) {
    nib_weights_desc desc = {sizeof desc, NIB_CPU, {NIB_BF16}, {NIB_BF16}, .n = 1, .k = 1};
    nib_plan best = {.size = sizeof best};
    check(nib_plan_for(&desc, NULL, 1, &best));
    json_t *levels = json_array();
    for (nib_cpu_level level = NIB_CPU_LEVEL_PORTABLE; level <= best.cpu_level; level++)
        json_array_append_new(levels, json_string(nib_cpu_level_name(level)));
    return json_pack("{s:s, s:s, s:i, s:o}", "name", "CPU", "target", "cpu", "threads",
                     best.threads, "levels", levels);
}

static json_t *describe_cuda(json_t *devices) {
    json_t *cuda = json_object();
    int32_t count = 0, version = 0;
    bool available = nib_device_count(&count) == NIB_OK;
    json_object_set_new(cuda, "available", json_boolean(available));
    if (!available)
        json_object_set_new(cuda, "reason", json_string(nib_last_error()));
    if (nib_compiler_version(&version) == NIB_OK)
        json_object_set_new(cuda, "nvrtc",
                            json_sprintf("%d.%d", version / 1000, version % 1000 / 10));
    else
        json_object_set_new(cuda, "nvrtc_reason", json_string(nib_last_error()));

    for (int32_t i = 0; available && i < count; i++) {
        nib_device gpu = {.size = sizeof gpu};
        if (nib_device_get(i, &gpu) != NIB_OK) {
            note("GPU %d: %s", i, nib_last_error());
            continue;
        }
        json_array_append_new(
            devices, json_pack("{s:s, s:s?, s:i, s:i, s:I, s:f, s:f}", "name", gpu.name, "target",
                               nib_target_name(gpu.target), "index", i, "multiprocessors",
                               gpu.multiprocessors, "memory_bytes", (json_int_t)gpu.memory_bytes,
                               "bytes_per_second", gpu.bytes_per_second, "flops", gpu.flops));
    }
    return cuda;
}

static const char *text_at(const json_t *object, const char *key) {
    const char *value = json_string_value(json_object_get(object, key));
    return value ? value : "";
}

static double number_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

static void print_pairs(json_t *pairs) {
    puts(json_object_size(pairs) ? ": weights x activations" : ": not supported");
    const char *weights;
    json_t *list;
    json_object_foreach(pairs, weights, list) {
        printf("  %-6s x", weights);
        for (size_t i = 0; i < json_array_size(list); i++)
            printf(" %s", json_string_value(json_array_get(list, i)));
        putchar('\n');
    }
}

/* Targets that support the same pairs share a list. */
static void print_targets(json_t *targets) {
    json_t *printed = json_object(), *pairs, *other_pairs;
    const char *name, *other;
    json_object_foreach(targets, name, pairs) {
        if (json_object_get(printed, name))
            continue;
        const char *separator = "\n";
        json_object_foreach(targets, other, other_pairs) {
            if (!json_equal(pairs, other_pairs))
                continue;
            printf("%s%s", separator, other);
            separator = " ";
            json_object_set_new(printed, other, json_true());
        }
        print_pairs(pairs);
    }
    json_decref(printed);
}

static void print_machine(const json_t *devices, const json_t *cuda) {
    const json_t *cpu = json_array_get(devices, 0), *levels = json_object_get(cpu, "levels");
    printf("Nibble %s\nCPU    threads: %.0f, levels:", nib_version(), number_at(cpu, "threads"));
    for (size_t i = 0; i < json_array_size(levels); i++)
        printf(" %s", json_string_value(json_array_get(levels, i)));
    putchar('\n');
    if (json_object_get(cuda, "reason"))
        printf("GPU    none: %s\n", text_at(cuda, "reason"));
    for (size_t i = 1; i < json_array_size(devices); i++) {
        const json_t *gpu = json_array_get(devices, i);
        printf("GPU %-2.0f %s, %s, %.0f multiprocessors, %.0f GB, %.0f GB/s, %.0f TFLOP/s\n",
               number_at(gpu, "index"), text_at(gpu, "name"), text_at(gpu, "target"),
               number_at(gpu, "multiprocessors"), number_at(gpu, "memory_bytes") / 1e9,
               number_at(gpu, "bytes_per_second") / 1e9, number_at(gpu, "flops") / 1e12);
    }
    printf("NVRTC  %s%s\n", json_object_get(cuda, "nvrtc") ? text_at(cuda, "nvrtc") : "none: ",
           text_at(cuda, "nvrtc_reason"));
}

void info_command(const arguments *args) {
    json_t *devices = json_pack("[o]", describe_cpu());
    json_t *cuda = describe_cuda(devices), *targets = json_object();
    for (int target = 0; target < TARGET_LIMIT; target++)
        if (nib_target_name((nib_target)target))
            json_object_set_new(targets, nib_target_name((nib_target)target),
                                supported_pairs((nib_target)target));
    json_t *all = json_pack("{s:s, s:o, s:o, s:o}", "version", nib_version(), "devices", devices,
                            "cuda", cuda, "targets", targets);
    if (args->values[OPT_JSON]) {
        print_json(all);
        return;
    }
    print_machine(devices, cuda);
    print_targets(targets);
    json_decref(all);
}
