/* The names of enum values. */
#include "api/check.h"

#include <stdio.h>
#include <string.h>

static const char *const targets[] = {
    [NIB_CPU] = "cpu",     [NIB_SM60] = "sm60",   [NIB_SM61] = "sm61",   [NIB_SM75] = "sm75",
    [NIB_SM80] = "sm80",   [NIB_SM86] = "sm86",   [NIB_SM89] = "sm89",   [NIB_SM90] = "sm90",
    [NIB_SM100] = "sm100", [NIB_SM103] = "sm103", [NIB_SM120] = "sm120", [NIB_SM121] = "sm121",
};
static const char *const layouts[] = {"dense", "indexed", "contiguous", "masked"};
static const char *const kernels[] = {"auto",  "cpu",     "general", "portable", "stream",
                                      "wgmma", "tcgen05", "scaled",  "dot",      "dot_tiled"};
static const char *const cpu_levels[] = {"auto",   "portable",    "avx2",
                                         "avx512", "avx512_vnni", "avx512_bf16"};
static const char *const scale_layouts[] = {"row_major", "128x4"};
static const char *const halves[] = {"none", "split", "interleaved"};
static const char *const activations[] = {"none",  "silu",   "gelu",
                                          "relu2", "swiglu", "swiglu_clamped"};
static const char *const roundings[] = {"ceil", "floor", "nearest"};
static const char *const scorings[] = {"softmax_after", "softmax_before"};
static const char *const mmqs[] = {"none", "mxfp4", "d4", "ds4", "d2s6"};
static const char *const mixings[] = {"none",          "add", "post",
                                      "post_combined", "pre", "pre_elementwise"};
static const char *const gates[] = {"given", "sigmoid", "silu"};

static const struct {
    const char *const *names;
    int count;
} tables[] = {
    [NAME_TARGET] = {targets, NIB_COUNT(targets)},
    [NAME_LAYOUT] = {layouts, NIB_COUNT(layouts)},
    [NAME_KERNEL] = {kernels, NIB_COUNT(kernels)},
    [NAME_CPU_LEVEL] = {cpu_levels, NIB_COUNT(cpu_levels)},
    [NAME_SCALE_LAYOUT] = {scale_layouts, NIB_COUNT(scale_layouts)},
    [NAME_HALVES] = {halves, NIB_COUNT(halves)},
    [NAME_ACTIVATION] = {activations, NIB_COUNT(activations)},
    [NAME_ROUNDING] = {roundings, NIB_COUNT(roundings)},
    [NAME_SCORING] = {scorings, NIB_COUNT(scorings)},
    [NAME_MMQ] = {mmqs, NIB_COUNT(mmqs)},
    [NAME_MIXING] = {mixings, NIB_COUNT(mixings)},
    [NAME_GATE] = {gates, NIB_COUNT(gates)},
};

/* Every enum's values are below this. */
enum { VALUE_LIMIT = 256 };

const char *enum_name(name_kind kind, int value) {
    if (kind == NAME_FORMAT) {
        const format_info *info = format_get((nib_format)value);
        return info ? info->name : NULL;
    }
    return value >= 0 && value < tables[kind].count ? tables[kind].names[value] : NULL;
}

typedef struct name_list {
    char text[512];
} name_list;

static name_list list_names(name_kind kind) {
    name_list list = {""};
    for (int value = 0; value < VALUE_LIMIT; value++) {
        const char *name = enum_name(kind, value);
        size_t used = strlen(list.text);
        if (name)
            snprintf(list.text + used, sizeof list.text - used, "%s%s", used ? ", " : "", name);
    }
    return list;
}

nib_status check_enum(const char *owner, const char *field, name_kind kind, int value) {
    if (enum_name(kind, value))
        return NIB_OK;
    return BAD_ARGUMENT("%s%s is %d; it must be one of %s", owner, field, value,
                        list_names(kind).text);
}

/* `result` points to an enum, which has the size of an int. */
static nib_status parse(name_kind kind, const char *what, const char *name, void *result) {
    REQUIRE(name);
    NIB_TRY(check_given("", what, result));
    for (int value = 0; value < VALUE_LIMIT; value++) {
        const char *known = enum_name(kind, value);
        if (known && strcmp(known, name) == 0) {
            memcpy(result, &value, sizeof value);
            return NIB_OK;
        }
    }
    return BAD_ARGUMENT("%s is \"%.64s\"; it must be one of %s", what, name, list_names(kind).text);
}

const char *nib_version(void) { return NIB_VERSION; }

const char *nib_format_name(nib_format format) { return enum_name(NAME_FORMAT, format); }
const char *nib_target_name(nib_target target) { return enum_name(NAME_TARGET, target); }
const char *nib_layout_name(nib_layout layout) { return enum_name(NAME_LAYOUT, layout); }
const char *nib_kernel_name(nib_kernel kernel) { return enum_name(NAME_KERNEL, kernel); }
const char *nib_cpu_level_name(nib_cpu_level level) { return enum_name(NAME_CPU_LEVEL, level); }

nib_status nib_format_parse(const char *name, nib_format *format) {
    return parse(NAME_FORMAT, "format", name, format);
}

nib_status nib_target_parse(const char *name, nib_target *target) {
    return parse(NAME_TARGET, "target", name, target);
}

nib_status nib_layout_parse(const char *name, nib_layout *layout) {
    return parse(NAME_LAYOUT, "layout", name, layout);
}

nib_status nib_kernel_parse(const char *name, nib_kernel *kernel) {
    return parse(NAME_KERNEL, "kernel", name, kernel);
}

nib_status nib_cpu_level_parse(const char *name, nib_cpu_level *level) {
    return parse(NAME_CPU_LEVEL, "cpu_level", name, level);
}
