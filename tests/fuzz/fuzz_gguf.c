/* The input is a GGUF file, or the two parts of a split one around "<part>". */
#include <string.h>

#include "harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char marker[] = "<part>", first[] = "a-00001-of-00002.gguf";
    const uint8_t *cut = memmem(data, size, marker, strlen(marker));
    put_file(first, data, cut ? (size_t)(cut - data) : size);
    if (cut)
        put_file("a-00002-of-00002.gguf", cut + strlen(marker), data + size - cut - strlen(marker));
    read_model(first);
    return 0;
}
