/* The input is a byte that chooses a JSON file, its text, a byte 1, and a listing of tensors. */
#include <string.h>

#include "base/base.h"
#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {
        "config.json",       "hf_quant_config.json",         "quantize_config.json",
        "quant_config.json", "model.safetensors.index.json", "quantization_config.json"};
    const uint8_t *end = size ? memchr(data + 1, 1, size - 1) : NULL;
    if (!end)
        return 0;
    put_file(names[data[0] % NIB_COUNT(names)], data + 1, end - data - 1);
    put_listed_tensors("a.safetensors", end + 1, data + size - end - 1);
    read_model("");
    return 0;
}
