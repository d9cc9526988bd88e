#include "format/mmq.h"

#include "format/codec.h"

enum { BLOCK = 32, READ_COLS = 128 };

/* Byte j of a block holds elements j and j + 16. Scales come in twos, with a gap of two bytes. */
static void write_mxfp4(const float *values, uint8_t *record) {
    uint8_t *codes = record + MMQ_HEADER_BYTES;
    for (int block = 0; block < 8; block++, values += BLOCK, codes += BLOCK / 2) {
        uint32_t scale = e8m0_encode(finite_amax(values, BLOCK), 6, NIB_ROUND_NEAREST);
        record[block / 2 * 4 + block % 2] = (uint8_t)scale;
        float divisor = e8m0_decode(scale);
        for (int j = 0; j < BLOCK / 2 && scale != E8M0_NAN; j++)
            codes[j] = (uint8_t)(e2m1_encode(values[j] / divisor) |
                                 e2m1_encode(values[j + BLOCK / 2] / divisor) << 4);
    }
}

/* Of 16 or 32 values, in the order of ggml's kernel: in fours, and then the halves of those. */
static float sum_of(const float *values, int count) {
    float sums[BLOCK / 4] = {0};
    for (int i = 0; i < count / 4; i++, values += 4)
        sums[i] = values[0] + values[1] + values[2] + values[3];
    for (int half = count / 8; half > 0; half /= 2)
        for (int i = 0; i < half; i++)
            sums[i] += sums[i + half];
    return sums[0];
}

/* Returns the scale. Values so small that the factor overflows become zeros. */
static float write_int8(const float *values, int count, uint8_t *codes) {
    float factor = 127 / finite_amax(values, count);
    for (int i = 0; i < count && isfinite(factor); i++)
        codes[i] = (uint8_t)(int)roundf(values[i] * factor);
    return isnan(factor) ? NAN : 1 / factor;
}

static void write_q8_1(nib_mmq kind, const float *values, uint8_t *record) {
    int count = kind == NIB_MMQ_D2S6 ? 2 * BLOCK : BLOCK;
    for (int i = 0; i < mmq_record_cols(kind) / count; i++) {
        float scale = write_int8(values + i * count, count, record + MMQ_HEADER_BYTES + i * count);
        float_store(record, kind == NIB_MMQ_DS4 ? 2 * i : i, kind == NIB_MMQ_D4 ? NIB_F32 : NIB_F16,
                    scale);
        if (kind == NIB_MMQ_DS4)
            float_store(record, 2 * i + 1, NIB_F16, sum_of(values + i * BLOCK, BLOCK));
    }
    for (int i = 0; i < 6 && kind == NIB_MMQ_D2S6; i++)
        float_store(record, 2 + i, NIB_F16, sum_of(values + i * BLOCK / 2, BLOCK / 2));
}

void mmq_quantize_row(const value_source *source, const mmq_image *image, int64_t row) {
    int64_t records = mmq_row_records(image->kind, image->cols), in_bank = row % image->bank_rows;
    int record_cols = mmq_record_cols(image->kind);
    for (int64_t index = 0; index < records; index++) {
        float values[2 * READ_COLS] = {0};
        int64_t first = index * record_cols, end = min_i64(first + record_cols, image->cols);
        for (int64_t col = first; col < end; col += READ_COLS)
            source->read(source->context, row, col, (int)min_i64(READ_COLS, end - col),
                         values + (col - first));
        uint8_t *record = image->data + MMQ_RECORD_BYTES * ((row - in_bank) * records +
                                                            index * image->bank_rows + in_bank);
        memset(record, 0, MMQ_RECORD_BYTES);
        if (image->kind == NIB_MMQ_MXFP4)
            write_mxfp4(values, record);
        else
            write_q8_1(image->kind, values, record);
    }
}
