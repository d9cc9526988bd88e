/* Exports the scalar codecs over arrays, for tests/python/test_codecs.py and test_gguf_blocks.py.
 */
#include "format/codec.h"
#include "format/gguf.h"

#define DECODER(type)                                                                              \
    NIB_API void decode_##type(const uint32_t *codes, float *values, int count) {                  \
        for (int i = 0; i < count; i++)                                                            \
            values[i] = type##_decode(codes[i]);                                                   \
    }

#define CODEC(type)                                                                                \
    DECODER(type)                                                                                  \
    NIB_API void encode_##type(const float *values, uint32_t *codes, int count) {                  \
        for (int i = 0; i < count; i++)                                                            \
            codes[i] = type##_encode(values[i]);                                                   \
    }

CODEC(e2m1)
CODEC(e4m3)
CODEC(e5m2)
CODEC(bf16)
CODEC(f16)
DECODER(e8m0)

NIB_API void copy_gguf_runs(const uint8_t *from, uint8_t *to, int runs, int format) {
    for (int i = 0; i < runs; i++) {
        gguf_run run = gguf_read_run(format, from, i);
        gguf_write_run(format, to, i, &run);
    }
}

NIB_API void encode_e8m0(const float *amax, uint32_t *codes, int count, int limit, int rounding) {
    for (int i = 0; i < count; i++)
        codes[i] = e8m0_encode(amax[i], (float)limit, rounding);
}
