#include "models.h"

#include <string.h>

#include <xxhash.h>

#include "base/base.h"
#include "scratch.h"

enum { N = 8, K = 64, EXPERTS = 2 };

static void put_text(const char *name, const char *text) {
    put_file(name, (const uint8_t *)text, strlen(text));
}

const char *put_gptq_folder(void) {
    static const char *const tensors[] = {"qweight I32 8 8", "qzeros I32 2 1", "scales F16 2 8",
                                          "g_idx I32 64", "bias F32 8"};
    char listing[2048] = "odd.compressed U8 8\n", *end = strchr(listing, '\0');
    for (int layer = 0; layer < 2 * EXPERTS; layer++)
        for (int i = 0; i < NIB_COUNT(tensors); i++)
            end += sprintf(end, "mlp.experts.%d.%s_proj.%s\n", layer / 2, layer % 2 ? "up" : "gate",
                           tensors[i]);
    *end++ = '\n';
    end = mempcpy(end, (const int32_t[]){1, 0}, 8); /* so that groups alternate */
    put_listed_tensors("a.safetensors", (const uint8_t *)listing, end - listing);
    put_text("model.safetensors.index.json",
             "{\"weight_map\": {\"odd.compressed\": \"a.safetensors\"}}");
    put_text("config.json", "{\"quantization_config\": {\"quant_method\": \"gptq\", \"bits\": 4, "
                            "\"group_size\": 32, \"desc_act\": true}}");
    return scratch_path("");
}

static uint8_t *put_number(uint8_t *at, uint64_t number, size_t bytes) {
    return mempcpy(at, &number, bytes);
}

static uint8_t *put_string(uint8_t *at, const char *text) {
    return mempcpy(put_number(at, strlen(text), 8), text, strlen(text));
}

static void put_gguf_part(const char *name, int part, const char *tensor) {
    enum { U32 = 4, MXFP4 = 39, DATA_BYTES = EXPERTS * N * K / 32 * 17 };
    uint8_t file[256 + DATA_BYTES] = "GGUF";
    uint8_t *at = put_number(put_number(put_number(file + 4, 3, 4), 1, 8), 2, 8);
    at = put_number(put_number(put_string(at, "split.no"), U32, 4), part, 4);
    at = put_number(put_number(put_string(at, "split.count"), U32, 4), 2, 4);
    at = put_number(put_string(at, tensor), 3, 4);
    at = put_number(put_number(put_number(at, K, 8), N, 8), EXPERTS, 8);
    at = put_number(put_number(at, MXFP4, 4), 0, 8);
    int64_t start = round_up(at - file, 32);
    for (int i = 0; i < DATA_BYTES; i++)
        file[start + i] = (uint8_t)(100 + (i + part) % 41);
    put_file(name, file, start + DATA_BYTES);
}

const char *put_split_gguf(void) {
    put_gguf_part("a-00001-of-00002.gguf", 0, "blk.0.ffn_gate_exps.weight");
    put_gguf_part("a-00002-of-00002.gguf", 1, "blk.0.ffn_up_exps.weight");
    return scratch_path("a-00002-of-00002.gguf");
}

static nib_status add_expert(const nib_model *model, int64_t index, int expert, uint64_t *digest) {
    float values[2 * N * K] = {0};
    nib_layer *layer;
    NIB_TRY(nib_layer_load(model, index, expert, &layer));
    nib_status status = nib_dequantize(layer->weights, values);
    nib_layer_free(layer);
    *digest = XXH3_64bits_withSeed(values, sizeof values, *digest);
    return status;
}

nib_status model_digest(const nib_model *model, uint64_t *digest) {
    nib_layer_info info = {sizeof info};
    *digest = 0;
    for (int64_t i = 0; nib_layer_get(model, i, &info) == NIB_OK; i++) {
        const char *text = info.unsupported ? info.unsupported : info.name;
        *digest = XXH3_64bits_withSeed(text, strlen(text), *digest);
        for (int expert = 0; !info.unsupported && expert < info.experts; expert++)
            NIB_TRY(add_expert(model, i, expert, digest));
    }
    return NIB_OK;
}
