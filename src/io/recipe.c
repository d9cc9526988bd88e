/* The choices that quantising a whole model takes, made once for the program and for Python. */
#include <float.h>
#include <fnmatch.h>

#include "base/float_mode.h"
#include "layer.h"

/* Embeddings are looked up, not multiplied. Output heads lose too much in few bits, and so do
 * routers, the layers inside them, and those by which sparse attention picks its tokens. T5's last
 * projection and BLIP-2's Q-Former overflow in F16, so transformers keeps them in FP32. */
bool nib_recipe_quantizes(const char *name) {
    static const char kept[] = "@(*embed*|*_emb|wte|wpe|shared|relative_attention_bias|lm_head|"
                               "head|output|classifier|score|gate|router|shared_expert_gate|"
                               "weights_proj)";
    /* These last words say too little, so the whole name is matched. */
    static const char kept_paths[] = "?(*.)@(@(gate|router|lm_head?(s)|compressor|qformer).*|"
                                     "transformer.w|predictions.decoder|DenseReluDense.wo)";
    return name && fnmatch(kept, last_word(name), FNM_EXTMATCH) != 0 &&
           fnmatch(kept_paths, name, FNM_EXTMATCH) != 0;
}

const char *nib_recipe_fused(const char *name) {
    static const char *const families[] = {"q_proj k_proj v_proj", "gate_proj up_proj", "w1 w3",
                                           "q_a_proj kv_a_proj_with_mqa"};
    for (int i = 0; name && i < NIB_COUNT(families); i++)
        if (is_listed(families[i], last_word(name)))
            return families[i];
    return NULL;
}

/* compressed-tensors stores the reciprocal, so this is a number that survives being inverted. */
float nib_recipe_tensor_scale(float largest) {
    DEFAULT_FLOAT_MODE();
    /* Arithmetic on registers alone could be moved to either side of a change of mode. */
    volatile float value = largest;
    float reciprocal = 6 * 448 / value;
    value = reciprocal > 0 && reciprocal < 1 / FLT_MIN ? 1 / reciprocal : 1;
    return value;
}

/* compressed-tensors allows no partial group. */
int32_t nib_recipe_group(const int64_t *k, int64_t count) {
    int32_t group = 128;
    for (int64_t i = 0; k && i < count; i++)
        while (k[i] % 32 == 0 && k[i] % group != 0)
            group /= 2;
    return group;
}
