/* Exports the scalar codecs over arrays, for tests/python/test_codecs.py. */
#include "format/codec.h"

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

NIB_API void encode_e8m0(const float *amax, uint32_t *codes, int count, int limit, int rounding) {
    for (int i = 0; i < count; i++)
        codes[i] = e8m0_encode(amax[i], (float)limit, rounding);
}
