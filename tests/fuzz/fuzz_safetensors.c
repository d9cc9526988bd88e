/* The input is a safetensors file, or a newline and then a listing of tensors. */
#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size && data[0] == '\n')
        put_listed_tensors("a.safetensors", data + 1, size - 1);
    else
        put_file("a.safetensors", data, size);
    read_model("a.safetensors");
    return 0;
}
