// Decoding to FP8 or INT8. A step is 32 columns: register j holds row j % 2 of packed step j / 2.
// Float group scales are left to the main loop.
#pragma once

static_assert(BYTE_PLACEMENT && !W_ZEROS, "not packed for an 8-bit route");

constexpr int STEP_K = 32;

// MXFP4 becomes E5M2 with its scale folded in. A row's largest block goes to the top of the range,
// element * 2^13, which is 2^12 above what the 16-bit decoders give.
constexpr int DECODE_SHIFT = W_FORMAT == FORMAT_MXFP4 ? -12 : 0;

// PRMT looks each magnitude up in a table of eight bytes, which holds 0, 0.5, 1, 1.5, 2, 3, 4 and 6
// times the block's scale. In E5M2 a step of the exponent is 4, so one multiply-add makes each half
// of the table. A row's magnitudes are four neighbouring nibbles, and its signs the top bits of
// bytes.
DEVICE void fold_e2m1(u32 x, const lane_weights &w, int group, u32 a[2]) {
    u32 magnitudes = x & 0x77777777;
    UNROLL for (int row = 0; row < 2; row++) {
        // The eight magnitudes as bytes; stored - 228, from 0 to 26, adds to each non-zero
        // exponent.
        u32 stored =
            W_LANE_BLOCKS ? w.scales[row] : permute(w.scales[0], 0, 0x4440 + 2 * group + row);
        u32 low = stored * 0x04040400 + (0x0A080400 - 228u * 0x04040400);
        u32 high = stored * 0x04040404 + (0x12100E0C - 228u * 0x04040404);
        a[row] = mask_or(x << 4 * row, 0x80808080, permute(low, high, magnitudes >> 16 * row));
    }
}

// A code is its value plus 8, and the two rows' codes alternate. PRMT looks up eight bytes, and a
// selector with its top bit set gives only its byte's sign. So each code is looked up twice, with
// that bit as it is and flipped. The table of -8 to -1 has its bytes halved, so that neither has a
// sign set, and the wrong one gives zero.
DEVICE void int4_to_e4m3(u32 x, u32 a[2]) {
    u32 both[2];
    UNROLL for (int half = 0; half < 2; half++) {
        u32 negative = permute(in_register(0x65666768), 0x5C606264, half_of(x, half));
        u32 others = permute(in_register(0x44403800), 0x4E4C4A48, half_of(x ^ 0x88888888, half));
        both[half] = 2 * negative + others;
    }
    a[0] = permute(both[0], both[1], 0x6420);
    a[1] = permute(both[0], both[1], 0x7531);
}

DEVICE void decode_step(const lane_weights &w, int step, u32 a[4]) {
    UNROLL for (int half = 0; half < 2; half++) {
        int packed_step = 2 * step + half;
        u32 *rows = a + 2 * half;
        if constexpr (W_BITS == 8) {
            rows[0] = w.words[2 * packed_step];
            rows[1] = w.words[2 * packed_step + 1];
        } else if constexpr (W_IS_E2M1) {
            fold_e2m1(w.words[packed_step], w, step, rows);
        } else if constexpr (OPERAND == OPERAND_S8) {
            UNROLL for (int row = 0; row < 2; row++) rows[row] =
                ((w.words[packed_step] >> 4 * row & 0x0F0F0F0F) + 0x78787878) ^ 0x80808080;
        } else {
            int4_to_e4m3(w.words[packed_step], rows);
        }
    }
}
