/* A placeholder for the CUDA back end: every call fails. */
#include "base/backend.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static nib_status absent(void) {
    return nib_set_error(NIB_ERROR_DEVICE, "this build has no CUDA back end");
}

static nib_status alloc(size_t bytes, void **memory) { return absent(); }
static void release(void *memory) {}
static nib_status copy(void *to, const void *from, size_t bytes) { return absent(); }
static nib_status time_work(nib_timed_work work, void *context, int32_t calls, double *us) {
    return absent();
}
static size_t slice_bytes(const nib_weights_desc *desc) { return 16; }
static nib_status pack(const nib_weights_desc *desc, const nib_matrix *source, void *slice,
                       int32_t limit, void *stream, int32_t *range) {
    return absent();
}
static nib_status unpack(const nib_weights_desc *desc, const void *slice, const nib_matrix *to,
                         void *stream) {
    return absent();
}
static nib_status plan_list(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                            nib_plan *plans, int32_t capacity, int32_t *count) {
    return absent();
}
static nib_status compile(const nib_weights_desc *desc, const nib_options *options, int64_t m,
                          const char *folder, int32_t *files) {
    return absent();
}
static nib_status prepare(const nib_weights_desc *desc, const nib_options *options,
                          const void *packed, void **op, int32_t *limit) {
    return absent();
}
static nib_status quantizer_create(const nib_quantizer_desc *desc, const void *consumer,
                                   void **quantizer) {
    return absent();
}

const backend cuda_backend = {
    .alloc = alloc,
    .free = release,
    .copy = copy,
    .time = time_work,
    .slice_bytes = slice_bytes,
    .pack = pack,
    .unpack = unpack,
    .plan_list = plan_list,
    .compile = compile,
    .prepare = prepare,
    .quantizer_create = quantizer_create,
};

__attribute__((weak)) nib_status cuda_device_count(int32_t *count) { return absent(); }
__attribute__((weak)) nib_status cuda_device_get(int32_t index, nib_device *device) {
    return absent();
}
__attribute__((weak)) nib_status cuda_compiler_version(int32_t *version) { return absent(); }
