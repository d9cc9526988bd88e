/* Checks of encodings. */
#include "api/check.h"
#include "base/phrase.h"

#include <string.h>

static bool is_group_size(int32_t size) { return size == 32 || size == 64 || size == 128; }

static nib_status complete_groups(const char *owner, const format_info *info,
                                  nib_encoding *encoding) {
    if (info->scale != SCALE_FLOAT) {
        int group = info->scale == SCALE_INLINE ? 0 : info->block;
        if (encoding->group && encoding->group != group)
            return BAD_ARGUMENT("%sgroup is %d; %s fixes it at %d", owner, encoding->group,
                                info->name, group);
        encoding->group = group;
    } else if (encoding->group && !is_group_size(encoding->group)) {
        return BAD_ARGUMENT("%sgroup is %d; it must be 0, 32, 64 or 128", owner, encoding->group);
    }

    if (!encoding->group_rows)
        encoding->group_rows = 1;
    bool has_tiles = encoding->format == NIB_FP8 && encoding->group;
    if (encoding->group_rows == 1 || (has_tiles && is_group_size(encoding->group_rows)))
        return NIB_OK;
    return BAD_ARGUMENT("%sgroup_rows is %d; it must be 1, or for fp8 with block scales 32, 64 or "
                        "128",
                        owner, encoding->group_rows);
}

nib_status encoding_complete(const char *owner, nib_encoding *encoding) {
    const format_info *info = format_get(encoding->format);
    if (!info)
        return check_enum(owner, "format", NAME_FORMAT, encoding->format);
    NIB_TRY(complete_groups(owner, info, encoding));

    if (encoding->scale_type)
        NIB_TRY(check_float_type(owner, "scale_type", encoding->scale_type));
    if (!encoding->scale_type || info->scale != SCALE_FLOAT || !encoding->group)
        encoding->scale_type = NIB_F32;

    if (encoding->flags & ~(uint32_t)(NIB_HAS_ZERO_POINTS | NIB_HAS_COLUMN_ORDER))
        return BAD_ARGUMENT("%sflags is %#x; it may hold only NIB_HAS_ZERO_POINTS and "
                            "NIB_HAS_COLUMN_ORDER",
                            owner, encoding->flags);
    if (encoding->flags && info->element != ELEMENT_INT)
        return BAD_ARGUMENT("%sflags is %#x with format %s; only integer formats have zero points "
                            "or a column order",
                            owner, encoding->flags, info->name);
    return NIB_OK;
}

static phrase describe(const nib_encoding *encoding) {
    const format_info *info = format_get(encoding->format);
    phrase scales = {""};
    if (info->scale == SCALE_FLOAT && encoding->group)
        scales =
            phrase_of(" with %s scales per %d x %d group", nib_format_name(encoding->scale_type),
                      encoding->group_rows, encoding->group);
    return phrase_of("%s%s%s%s", info->name, scales.text,
                     encoding->flags & NIB_HAS_ZERO_POINTS ? ", zero points" : "",
                     encoding->flags & NIB_HAS_COLUMN_ORDER ? ", column order" : "");
}

nib_status check_activation_encoding(const char *name, const nib_encoding *encoding) {
    if (!format_is_activation(encoding->format))
        return UNSUPPORTED("%s is %s, which is not an activation format", name,
                           describe(encoding).text);
    if (format_get(encoding->format)->scale != SCALE_FLOAT)
        return NIB_OK;
    bool may_group = encoding->format != NIB_INT4;
    bool plain_groups = may_group && encoding->group == 128 && encoding->group_rows == 1 &&
                        encoding->scale_type == NIB_F32;
    if (!encoding->flags && (!encoding->group || plain_groups))
        return NIB_OK;
    return UNSUPPORTED("%s is %s; %s activations take no flags, and group 0%s", name,
                       describe(encoding).text, nib_format_name(encoding->format),
                       may_group ? " or f32 scales per 1 x 128 group" : "");
}

nib_status check_same_encoding(const char *name, const nib_encoding *given,
                               const nib_encoding *expected) {
    if (memcmp(given, expected, sizeof *given) == 0)
        return NIB_OK;
    return BAD_ARGUMENT("%s is %s; it must be %s", name, describe(given).text,
                        describe(expected).text);
}

nib_status check_whole_blocks(const char *owner, const char *field, int64_t cols,
                              nib_format format) {
    const format_info *info = format_get(format);
    if (!info->block || cols % info->block == 0)
        return NIB_OK;
    return BAD_ARGUMENT("%s%s is %" PRId64 "; K must be a multiple of %d, the block size of %s",
                        owner, field, cols, info->block, info->name);
}
