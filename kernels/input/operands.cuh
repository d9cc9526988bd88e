// From codes and block scales to the operands of the prepared form (plan/prepared.h).
#pragma once

#include "input/chunk.cuh"

constexpr int OPERAND_SIZE = OPERAND_BYTES(OPERAND);
constexpr int OPERAND_WORDS = CHUNK_COLS * OPERAND_SIZE / 4;

static_assert(!TO_PREPARED || OPERAND_SIZE > 1 || (OPERAND == OPERAND_E4M3 && IS_E4M3) ||
                  (OPERAND == OPERAND_E5M2 && ACTS == FORMAT_MXFP4) ||
                  (OPERAND == OPERAND_S8 && (ACTS == FORMAT_INT8 || ACTS == FORMAT_INT4)),
              "this 8-bit operand cannot hold these activations");

constexpr bool KEEPS_GROUP_SCALES = FLOAT_GROUPS && OPERAND_SIZE == 1;
static_assert(!(KEEPS_GROUP_SCALES && COLUMN_ORDER), "group scales cannot follow a column order");

// A normalised row is multiplied by the power of two that gives its largest block scale the
// exponent TOP_EXPONENT, the most at which the largest element still fits the operand. BF16 that
// NARROWS to F16 has no scales, so there it is the largest element's exponent.
constexpr bool NARROWS = TO_PREPARED && ACTS == FORMAT_BF16 && OPERAND == OPERAND_F16;
constexpr bool NORMALISES =
    TO_PREPARED &&
    (OPERAND == OPERAND_F16 ? IS_MX || HAS_FLOAT_SCALES || NARROWS : IS_MX && OPERAND_SIZE == 1);
constexpr bool MAY_BE_WIDE = NORMALISES && OPERAND == OPERAND_F16;
constexpr int TOP_EXPONENT = OPERAND == OPERAND_E4M3 ? 0
                             : NARROWS               ? 15
                             : IS_E2M1               ? 13
                             : ACTS == FORMAT_FP8    ? 6
                                                     : 7;

// What a row's chunks have in common.
struct row_survey {
    u32 largest = 0; // a magnitude's bits, or the biased exponent of a block scale
    u32 least = ~0u; // what decides whether F16 holds the row; see survey_scales
};

struct normalisation {
    int exponent; // biased, of the largest block scale; 255 if one is not finite
    bool wide;
};

// Eight E2M1 codes as 8-bit floats, given those of the eight magnitudes.
DEVICE words<2> look_up_e2m1(u32 codes, const words<2> &table) {
    u32 magnitudes = codes & 0x77777777;
    return {permute(table.at[0], table.at[1], magnitudes) |
                (__byte_perm(codes << 4, codes, 0x5140) & 0x80808080),
            permute(table.at[0], table.at[1], magnitudes >> 16) |
                (__byte_perm(codes << 4, codes, 0x7362) & 0x80808080)};
}

// The E2M1 magnitudes times 2^exponent in E5M2, rounded to nearest even, for exponents up to 13.
DEVICE words<2> e5m2_table(int exponent) {
    words<2> table = {0x3E3C3800 + exponent * 0x04040400u, 0x46444240 + exponent * 0x04040404u};
    if (exponent >= -13)
        return table;
    // A subnormal's code is its value in units of 2^-16. Here those become units of 2^-149.
    float factor = as_float((max(exponent, -32) + 16 + 127) << 23);
    const u32 unscaled[8] = {0, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46};
    table = {};
    UNROLL for (int i = 1; i < 8; i++) {
        int normal = (int)unscaled[i] + 4 * exponent;
        u32 subnormal = as_bits(__fmul_rn(e2m1_to_float(i) * factor, 0x1p-149f));
        table.at[i / 4] |= (normal >= 4 ? normal : subnormal) << (i % 4 * 8);
    }
    return table;
}

// The elements, before any scale.
DEVICE values decode(const words<CODE_WORDS> &codes) {
    values v;
    UNROLL for (int i = 0; i < CHUNK_COLS; i += 2) {
        u32 word = codes.at[i * CODE_BITS / 32];
        int shift = i * CODE_BITS % 32;
        if (IS_16_BIT) {
            widen_pair(word, ACTS == FORMAT_BF16, v.at[i], v.at[i + 1]);
        } else if (IS_E4M3) {
            unpack_e4m3(word >> shift, v.at[i], v.at[i + 1]);
        } else if (IS_E2M1) { // E5M2 is the high byte of F16
            u32 four = look_up_e2m1(word, e5m2_table(0)).at[i % 8 / 4];
            widen_pair(__byte_perm(four, 0, i % 4 ? 0x3424 : 0x1404), false, v.at[i], v.at[i + 1]);
        } else { // offset codes become the low bits of 2^23, which avoids slow conversions
            constexpr u32 OFFSET = 1 << (CODE_BITS - 1);
            word ^= CODE_BITS == 8 ? 0x80808080 : 0;
            UNROLL for (int j = 0; j < 2; j++) {
                u32 code = word >> (shift + j * CODE_BITS) & (2 * OFFSET - 1);
                v.at[i + j] = as_float(as_bits(0x1p23f) | code) - (0x1p23f + OFFSET);
            }
        }
    }
    return v;
}

DEVICE float block_scale(const coded_chunk &chunk) {
    if (ACTS == FORMAT_NVFP4)
        return e4m3_to_float(chunk.scale);
    return IS_MX ? e8m0_to_float(chunk.scale) : HAS_FLOAT_SCALES ? as_float(chunk.scale) : 1.0f;
}

// `least` is the least magnitude that is not zero.
DEVICE void survey_elements(const coded_chunk &chunk, row_survey &survey) {
    values v = decode(chunk.codes);
    u32 most = 0, below = ~1u; // zero wraps around
    UNROLL for (int i = 0; i < CHUNK_COLS; i++) {
        most = max(most, as_bits(v.at[i]) & MAGNITUDE);
        below = min(below, (as_bits(v.at[i]) & MAGNITUDE) - 1);
    }
    survey = {max(survey.largest, most >> 23), min(survey.least, below + 1)};
}

// Zeros may carry any finite scale, so they have no say. `least` is, for MX, the exponent of the
// lowest set bit of any value, biased by 127 + 10, and for groups the least non-zero magnitude.
DEVICE void survey_scales(const coded_chunk &chunk, row_survey &survey) {
    if (NARROWS)
        return survey_elements(chunk, survey);
    u32 any = 0;
    UNROLL for (int i = 0; i < CODE_WORDS; i++) any |= chunk.codes.at[i];
    any &= IS_E2M1 ? 0x77777777 : IS_E4M3 ? 0x7F7F7F7F : ~0u;
    u32 exponent = IS_MX ? chunk.scale : chunk.scale >> 23 & 0xFF;
    if (any != 0 || exponent == 255)
        survey.largest = max(survey.largest, exponent);
    if (!MAY_BE_WIDE || any == 0)
        return;

    values v = decode(chunk.codes);
    if (IS_MX) {
        u32 bits = 0; // of the magnitudes in units of 2^-9
        UNROLL for (int i = 0; i < CHUNK_COLS; i++) bits |= as_bits(fabsf(v.at[i]) + 0x1p14f);
        survey.least = min(survey.least, exponent + __ffs(bits));
    } else if (block_scale(chunk) != 0.0f) {
        u32 below = ~0u; // zero wraps around
        UNROLL for (int i = 0; i < CHUNK_COLS; i++) {
            below = min(below, (as_bits(v.at[i]) & MAGNITUDE) - 1);
        }
        survey.least =
            min(survey.least, as_bits(as_float(below + 1) * block_scale(chunk)) & MAGNITUDE);
    }
}

// What a normalised row's group scales are multiplied by.
DEVICE float group_factor(int exponent) { return as_float((254 + TOP_EXPONENT - exponent) << 23); }

DEVICE normalisation normalisation_of(const row_survey &survey) {
    // The floor keeps group_factor finite, and a narrowed row's scale far from underflow.
    constexpr u32 FLOOR = NARROWS ? 96 : HAS_FLOAT_SCALES ? TOP_EXPONENT : 0;
    // From 2^-17 up, even F16's subnormals hold BF16's eight bits.
    constexpr float LEAST_HELD = NARROWS ? 0x1p-17f : 0x1p-14f;
    normalisation row = {(int)max(survey.largest, FLOOR), false};
    if (MAY_BE_WIDE && row.exponent != 255 && survey.least != ~0u)
        row.wide = IS_MX ? (int)survey.least - 10 - row.exponent + TOP_EXPONENT < -24
                         : as_float(survey.least) * group_factor(row.exponent) < LEAST_HELD;
    return row;
}

// What undoes the normalisation.
DEVICE float row_scale_of(const normalisation &row) {
    if (!NORMALISES || row.wide)
        return 1.0f;
    return e8m0_to_float(row.exponent) * as_float((127 - TOP_EXPONENT) << 23);
}

DEVICE int normalised_mx_exponent(const coded_chunk &chunk, const normalisation &row) {
    return min((int)chunk.scale - row.exponent, 0) + TOP_EXPONENT;
}

DEVICE float normalised_scale(const coded_chunk &chunk, const normalisation &row) {
    if (!NORMALISES || row.wide)
        return block_scale(chunk);
    if (IS_MX)
        return as_float(max(normalised_mx_exponent(chunk, row) + 127, 0) << 23);
    if (NARROWS)
        return group_factor(row.exponent);
    // Only zeros can reach the limit, which keeps their products from being NaN.
    return fmaxf(fminf(block_scale(chunk) * group_factor(row.exponent), 0x1p16f), -0x1p16f);
}

DEVICE words<OPERAND_WORDS> to_operands(const coded_chunk &chunk, const normalisation &row) {
    words<OPERAND_WORDS> w;
#if OPERAND == OPERAND_E5M2
    words<2> table = e5m2_table(normalised_mx_exponent(chunk, row));
    words<2> low = look_up_e2m1(chunk.codes.at[0], table),
             high = look_up_e2m1(chunk.codes.at[1], table);
    w = {low.at[0], low.at[1], high.at[0], high.at[1]};
#elif OPERAND == OPERAND_S8 && ACTS == FORMAT_INT4
    UNROLL for (int i = 0; i < 4; i++) {
        u32 codes = chunk.codes.at[i / 2];
        u32 bytes = __byte_perm(codes, codes >> 4, i % 2 ? 0x7362 : 0x5140) & 0x0F0F0F0F;
        w.at[i] = (bytes + 0x78787878) ^ 0x80808080; // minus 8, with no borrow between bytes
    }
#elif OPERAND == OPERAND_S8 || (OPERAND == OPERAND_E4M3 && ACTS == FORMAT_FP8) ||                  \
    (OPERAND == OPERAND_BF16 && ACTS == FORMAT_BF16) ||                                            \
    (OPERAND == OPERAND_F16 && ACTS == FORMAT_F16)
    w = chunk.codes;
#else
    values v = decode(chunk.codes);
    if (HAS_BLOCK_SCALES || NARROWS)
        v = times(v, normalised_scale(chunk, row));
#if OPERAND == OPERAND_F32
    UNROLL for (int i = 0; i < CHUNK_COLS; i++) w.at[i] = as_bits(v.at[i]);
#elif OPERAND == OPERAND_E4M3
    w = pack_e4m3(v);
#else
    w = OPERAND == OPERAND_BF16 || row.wide ? pack_16_bit(v, true) : pack_16_bit(v, false);
#endif
#endif
    return w;
}
