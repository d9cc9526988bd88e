/* The names of enum values. */
#include "api/check.h"
#include "backend/shape.h"
#include "base/phrase.h"
#include "plan/family.h"
#include "plan/profile.h"
#include "tables/epilogue.h"

#include <string.h>

/* The names that no other table holds. The GPUs' targets and kernels are the planner's. */
static const char *const NAMES[][8] = {
    [NAME_TARGET] = {"cpu"},
    [NAME_KERNEL] = {"auto", "cpu"},
    [NAME_CPU_LEVEL] = {"auto", "portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"},
    [NAME_SCALE_LAYOUT] = {"row_major", "128x4", "gguf"},
    [NAME_HALVES] = {"none", "split", "interleaved"},
    [NAME_ROUNDING] = {"ceil", "floor", "nearest"},
    [NAME_SCORING] = {"softmax_after", "softmax_before"},
    [NAME_MMQ] = {"none", "mxfp4", "d4", "ds4", "d2s6"},
    [NAME_MIXING] = {"none", "add", "post", "post_combined", "pre", "pre_elementwise"},
    [NAME_GATE] = {"given", "sigmoid", "silu"},
};

/* Every enum's values are below this. */
enum { VALUE_LIMIT = 256 };

const char *enum_name(name_kind kind, int value) {
    if (kind == NAME_FORMAT) {
        const format_info *info = format_get((nib_format)value);
        return info ? info->name : NULL;
    }
    if (kind == NAME_TARGET && profile_of((nib_target)value))
        return profile_of((nib_target)value)->name;
    if (kind == NAME_KERNEL && family_of((nib_kernel)value))
        return family_of((nib_kernel)value)->name;
    if (kind == NAME_ACTIVATION)
        return value >= 0 && value < NIB_COUNT(ACTIVATIONS) ? ACTIVATIONS[value].name : NULL;
    if (kind == NAME_LAYOUT)
        return value >= 0 && value < NIB_COUNT(LAYOUT_NAMES) ? LAYOUT_NAMES[value] : NULL;
    return value >= 0 && value < NIB_COUNT(NAMES[kind]) ? NAMES[kind][value] : NULL;
}

static phrase list_names(name_kind kind) {
    phrase list = {""};
    for (int value = 0; value < VALUE_LIMIT; value++)
        if (enum_name(kind, value))
            list = phrase_of("%s%s%s", list.text, *list.text ? ", " : "", enum_name(kind, value));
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

#define NAME_CALLS(what, kind)                                                                     \
    const char *nib_##what##_name(nib_##what value) { return enum_name(kind, value); }             \
    nib_status nib_##what##_parse(const char *name, nib_##what *value) {                           \
        return parse(kind, #what, name, value);                                                    \
    }

/* nib_format_name, nib_format_parse, and so on. */
NAME_CALLS(format, NAME_FORMAT)
NAME_CALLS(target, NAME_TARGET)
NAME_CALLS(layout, NAME_LAYOUT)
NAME_CALLS(kernel, NAME_KERNEL)
NAME_CALLS(cpu_level, NAME_CPU_LEVEL)
NAME_CALLS(activation, NAME_ACTIVATION)
