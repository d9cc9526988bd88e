#include "format/format.h"

#include "base/base.h"

const format_info *format_get(nib_format format) {
    int index = (int)format;
    return index > 0 && index < NIB_COUNT(FORMATS) ? &FORMATS[index] : NULL;
}

bool encoding_needs_outer_scale(const nib_encoding *encoding) {
    scale_kind scale = FORMATS[encoding->format].scale;
    return scale == SCALE_E4M3 || (scale == SCALE_FLOAT && encoding->group == 0);
}
