// Decoding to BF16 or F16. A step is 16 columns: register j holds row j % 2, and elements j / 2
// and j / 2 + 2. Scales travel as one register, with the first row's in its low half.
//
// No decoder converts. Each moves a code's bits to where the wider type reads them as the right
// value times a fixed power of two, or plus a fixed number. One FMA then undoes that, for two
// weights at once, and applies the block's scale.
//
// Take the MXFP4 weight in row 5 and column 19, for BF16 activations:
//
//   1. The checkpoint has it in the high nibble of the row's byte 9. Say that is 1101: sign 1,
//      exponent 10 and mantissa 1, so -3. Its block's scale is 125, so 2^-2, and its value -0.75.
//   2. In packing.cuh's terms, row 5 is g = 2 and row = 1, and column 19 is step 1, t = 1 and
//      i = 2. So packing puts it in word 1 of lane 9, for the high half of register 1: the mantissa
//      in bit 25, the exponent in bits 26 and 27, and the sign in bit 2. With the row's base at
//      128, it stores the scale as 125 - 128 + 254 = 251.
//   3. widen_e2m1 rotates the whole word right by 3 and masks it, which leaves 0x8140 in that half.
//      As BF16 that is -3 * 2^-126.
//   4. operand_scales shifts 251 into a BF16 exponent, which makes 2^124.
//   5. decode_step multiplies the two. The product, -0.75, is exact, and is the operand.
//
// That base is the usual one for BF16, and makes the row's shift 0. A row whose scales do not fit
// gets another; see shift_of in pack.cu. The epilogue multiplies the sum by 2^shift, and by any
// scale of the whole tensor. NVFP4 takes the same steps, with its scales repacked as E5M3.
#pragma once

constexpr int STEP_K = 16;
constexpr int DECODE_SHIFT = 0;
constexpr bool TO_BF16 = OPERAND == OPERAND_BF16;

#if OPERAND == OPERAND_BF16
#define PAIR_TYPE "bf16x2"
#else
#define PAIR_TYPE "f16x2"
#endif

DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." PAIR_TYPE " %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// The addend is -0, which leaves a zero's sign alone.
DEVICE u32 multiply_pair(u32 a, u32 b) { return fma_pair(a, b, 0x80008000); }

DEVICE u32 subtract_pair(u32 a, u32 b) { return fma_pair(b, twice(TO_BF16 ? 0xBF80 : 0xBC00), a); }
DEVICE u32 pack_pair(float a, float b) { return TO_BF16 ? pack_bf16(a, b) : pack_f16(a, b); }
DEVICE float half_to_float(u32 bits) { return TO_BF16 ? bf16_to_float(bits) : f16_to_float(bits); }

// One half in both halves. Written as moves, it becomes an operand modifier and costs nothing.
DEVICE u32 of_row(u32 both, int row) {
    u32 pair;
    if (row == 0)
        asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(pair) : "r"(both));
    else
        asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(pair) : "r"(both));
    return pair;
}

// A group's two one-byte entries, one in each half.
DEVICE u32 spread_bytes(const u32 *words, int group) {
    return permute(words[group / 2], 0, group % 2 ? 0x4342 : 0x4140);
}

DEVICE float2 f16_pair_to_floats(u32 pair) {
    float2 v;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(v.x), "=f"(v.y)
        : "r"(pair));
    return v;
}

// The bits of E2M1 at the bottom of the exponent: element * 2^-126 in BF16, or * 2^-14 in F16. That
// holds for 0.5 too, since E2M1's subnormal becomes a subnormal.
//
// Placed for BF16, each half of a word has an element for each of the four registers:
//
//     bit        15  14 13 12  11 10  9   8  7  6   5   4  3   2   1  0
//     register    0   2  2  2   1  1  1   0  0  0   2'  3  3   1'  3  3
//     field       s  e1 e0  m  e1 e0  m  e1 e0  m   s  e0  m   s   s e1
//
// A prime marks a sign that belongs to the other half. The mask 0x81C0 keeps BF16's sign, its two
// lowest exponent bits and its highest mantissa bit. Register 0 lies there already, and rotations
// by 3 and 6 bring 1 and 2. Register 3 has the bits that are left, 0x1B. Multiplying by 0x4108 adds
// copies shifted by 3, 8 and 14, which never overlap, and which put its bits under the mask.
//
// Placed for F16, each byte has two elements, and the mask is 0x8E00. Placed for bytes, magnitudes
// are PRMT's selectors, into tables of the result's low and high bytes.
DEVICE void widen_e2m1(u32 x, u32 a[4]) {
    if (BYTE_PLACEMENT) {
        u32 magnitudes = x & 0x77777777;
        UNROLL for (int row = 0; row < 2; row++) {
            u32 selectors = magnitudes >> 16 * row;
            u32 low = TO_BF16 ? permute(0xC0804000, 0xC0804000, selectors) : 0;
            u32 signs =
                FP4_PLACEMENT ? permute(0x80808080, 0x80808080, x >> 16 * row) << 1 : x << 4 * row;
            u32 high = mask_or(signs, 0x80808080,
                               TO_BF16 ? permute(0, 0x01010101, selectors)
                                       : permute(0x06040200, 0x0E0C0A08, selectors));
            a[row] = permute(low, high, 0x6240);
            a[row + 2] = permute(low, high, 0x7351);
        }
    } else if (TO_BF16) {
        a[0] = x & 0x81C081C0;
        a[1] = __funnelshift_r(x, x, 3) & 0x81C081C0;
        a[2] = __funnelshift_r(x, x, 6) & 0x81C081C0;
        a[3] = (x & 0x001B001B) * 0x4108 & 0x81C081C0;
    } else {
        u32 second = (x >> 3 & 0x0E0E0E0E) | (x << 7 & ~0x0E0E0E0E);
        a[0] = x << 8 & 0x8E008E00;
        a[1] = second << 8 & 0x8E008E00;
        a[2] = x & 0x8E008E00;
        a[3] = second & 0x8E008E00;
    }
}

// Likewise for the odd bytes of x: element * 2^-120 in BF16, or * 2^-8 in F16. The sign stays, and
// the other seven bits move down until the exponents end at the same bit.
DEVICE u32 widen_e4m3(u32 x) {
    return mask_or(x, 0x80008000, TO_BF16 ? x >> 4 & 0x07F007F0 : x >> 1 & 0x3F803F80);
}

// An integer in the mantissa of this number, 128 or 1024, adds to it exactly.
constexpr u32 MAGIC = TO_BF16 ? 0x43004300 : 0x64006400;

DEVICE u32 widen_int8(const lane_weights &w, int step, int j) {
    u32 x = integer_bytes(w, step, j % 2) >> j / 2 * 8;
    // The sign bit, worth -128, is subtracted apart: BF16's mantissa holds only seven bits.
    u32 value = subtract_pair(mask_or(x, 0x007F007F, MAGIC), mask_or(x, 0x00800080, MAGIC));
    if (!W_ZEROS)
        return value;
    int group = group_of_step(step);
    u32 zeros = pack_pair(zero_point(w, group, 0), zero_point(w, group, 1));
    return subtract_pair(value, of_row(zeros, j % 2));
}

DEVICE u32 widen_small_int(const lane_weights &w, int step, int j) {
    u32 biased = W_HAS_CODEBOOK || W_HAS_TRITS
                     ? mask_or(integer_bytes(w, step, j % 2) >> j / 2 * 8, 0x00FF00FF, MAGIC)
                     : gather_codes(w, step, j % 2, j / 2, twice(1), MAGIC);
    if (!W_ZEROS)
        return subtract_pair(biased, MAGIC | twice(DEFAULT_ZERO));
    return subtract_pair(biased, of_row(spread_bytes(w.zeros, group_of_step(step)) | MAGIC, j % 2));
}

DEVICE void widen_elements(const lane_weights &w, int step, u32 a[4]) {
    UNROLL for (int j = 0; j < 4; j++) {
        if constexpr (W_BITS == 16)
            a[j] = w.words[4 * step + j];
        else if constexpr (W_IS_E4M3)
            a[j] = widen_e4m3(w.words[2 * step + j % 2] << (j < 2 ? 8 : 0));
        else if constexpr (W_BITS == 8 || (W_HAS_CODEBOOK && !DEFAULT_ZERO))
            a[j] = widen_int8(w, step, j);
        else if constexpr (W_IS_INT || W_IS_GGUF)
            a[j] = widen_small_int(w, step, j);
        if (W_FORMAT == FORMAT_FP8) // by 2^120 or 2^8
            a[j] = multiply_pair(a[j], twice(TO_BF16 ? 0x7B80 : 0x5C00));
    }
}

// Each stored byte is shifted into a 16-bit float. An MX scale is its exponent. An NVFP4 scale is
// E5M3, which is the top of an F16, and which 0x7000 moves from that bias to BF16's.
DEVICE u32 operand_scales(const lane_weights &w, int group) {
    if (W_FLOAT_SCALES)
        return w.scales[group];
    u32 bytes = spread_bytes(w.scales, group);
    if (W_IS_MX)
        return TO_BF16 ? bytes * 128 : (bytes & 0x001F001F) * 1024;
    return TO_BF16 ? bytes * 16 + 0x70007000 : bytes * 128;
}

// A group's scale or minimum, times `gain`. Small integers of four bits are taken two at a time, as
// F16 subnormals, which needs a third of the shifts and masks.
DEVICE float level_times(const lane_weights &w, int level, int group, int row, float gain) {
    if (SMALL_BITS != 4)
        return level_value(w, level, group, row) * gain;
    int position = small_position(level, group, row);
    float2 both = f16_pair_to_floats(w.small[position / 32] >> position % 16 & 0x000F000F);
    float factor = f16_to_float(stored_scale(w, level, row)) * (gain * 0x1p24f);
    return factor * (position & 16 ? both.y : both.x);
}

// The two terms may nearly cancel, so they meet in FP32. A code is an F16 subnormal, times 2^-24.
DEVICE void decode_with_minima(const lane_weights &w, int step, u32 a[4]) {
    UNROLL for (int j = 0; j < 4; j++) {
        float scale = level_times(w, 0, group_of_step(step), j % 2, 0x1p24f);
        float minimum = level_times(w, 1, group_of_step(step), j % 2, MINIMUM_SIGN);
        float2 codes = f16_pair_to_floats(gather_codes(w, step, j % 2, j / 2, twice(1), 0));
        a[j] = pack_pair(fmaf(codes.x, scale, -minimum), fmaf(codes.y, scale, -minimum));
    }
}

// BF16 is evenly spaced through its subnormals and its first exponent. So where they lie, the first
// row's nibbles are code * 2^-133, and the second's code * 2^-129. The scale takes the inverse, and
// eight times it is exact too, so the FMA rounds (code - 8) * scale just once.
DEVICE void decode_plain_int4(const lane_weights &w, int step, u32 a[4]) {
    u32 scales = w.scales[group_of_step(step)];
    u32 raised =
        multiply_pair(multiply_pair(scales, twice(0x7F00)), 0x40804280); // 2^127, 2^2 and 2^6
    u32 zeros = multiply_pair(scales, twice(0xC100));                    // -8
    UNROLL for (int j = 0; j < 4; j++) {
        u32 codes = w.words[step] >> j / 2 * 8 & twice(15 << j % 2 * 4);
        a[j] = fma_pair(codes, of_row(raised, j % 2), of_row(zeros, j % 2));
    }
}

DEVICE void decode_step(const lane_weights &w, int step, u32 a[4]) {
    if constexpr (W_IS_PLAIN_INT4 && TO_BF16)
        return decode_plain_int4(w, step, a);
    if constexpr (W_HAS_MINIMA)
        return decode_with_minima(w, step, a);
    if constexpr (W_IS_E2M1)
        widen_e2m1(w.words[step], a);
    else
        widen_elements(w, step, a);
    int group = group_of_step(step);
    constexpr bool OTHER_TYPE = W_SCALE_TYPE != (TO_BF16 ? FORMAT_BF16 : FORMAT_F16);
    if constexpr (LATE_SCALES) {
        return;
    } else if constexpr (W_FLOAT_SCALES && (OTHER_TYPE || W_HAS_SMALL_SCALES)) {
        // The scale goes in two parts, so that the product is still rounded only once.
        float first = group_scale(w, group, 0), second = group_scale(w, group, 1);
        u32 high = pack_pair(first, second);
        u32 low = pack_pair(first - half_to_float(high), second - half_to_float(high >> 16));
        UNROLL for (int j = 0; j < 4; j++) a[j] =
            fma_pair(a[j], of_row(high, j % 2), multiply_pair(a[j], of_row(low, j % 2)));
    } else if constexpr (W_GROUP != 0) {
        u32 scales = operand_scales(w, group);
        UNROLL for (int j = 0; j < 4; j++) a[j] = multiply_pair(a[j], of_row(scales, j % 2));
    }
}
