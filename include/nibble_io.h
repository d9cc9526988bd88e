/* Nibble's checkpoints: reading safetensors, model folders and GGUF, and laying matrices out for
 * storage. Link with -lnibble_io -lnibble.
 *
 * Files are mapped, not read. Strings and tensor data belong to the model, and last until it is
 * closed. Failures leave their message in nib_last_error(). Threads may share a model.
 *
 * Set a struct's `size` to its sizeof. The library fills the fields that both of you know, and
 * zeroes any that are newer than it is.
 */
#ifndef NIBBLE_IO_H
#define NIBBLE_IO_H

#include "nibble.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nib_model nib_model;

/* `path` is a safetensors file, a model folder, a GGUF file or any part of a split one. It fails
 * only for a missing or damaged file. A layer whose tensors or settings are not all understood is
 * listed with the reason, and the others load. */
NIB_API nib_status nib_model_open(const char *path, nib_model **model);
NIB_API void nib_model_close(nib_model *model);

/* The text of config.json, or NULL if the model has none. */
NIB_API const char *nib_model_config(const nib_model *model);

/* The path of each file of tensors in turn, then NULL. */
NIB_API const char *nib_model_file(const nib_model *model, int64_t index);

/* ---- Tensors as stored ---- */

enum { NIB_MAX_RANK = 8 };

typedef struct nib_tensor {
    size_t size;
    const char *name;
    const char *file;
    const char *dtype; /* as the file spells it, such as "BF16", "F8_E4M3" or "Q4_K" */
    nib_format format; /* F32, BF16 or F16; NONE for any other type */
    int32_t rank;
    int64_t shape[NIB_MAX_RANK]; /* in elements, slowest first, in a GGUF file too */
    const void *data;            /* read-only, and not necessarily aligned */
    size_t bytes;
    const char *layer;   /* the listed layer that it belongs to, or NULL, as for a norm */
    bool is_calibration; /* a scale or zero point for activations or a KV cache, not a weight */
} nib_tensor;

/* A model of `count` tensors in host memory, which stays the caller's and must outlive it. Each is
 * tensors[0].size bytes, and needs its name, dtype, shape, data and bytes. `label` stands for the
 * path in messages. `encoding` (optional) is that of every layer, and takes the place of a config.
 */
NIB_API nib_status nib_model_create(const char *label, const nib_tensor *tensors, int64_t count,
                                    const nib_encoding *encoding, nib_model **model);

/* The same, under the settings of `like`'s config. It is for tensors of that checkpoint, or new
 * values of them, that another loader delivers. The result may outlive `like`. */
NIB_API nib_status nib_model_create_like(const nib_model *like, const nib_tensor *tensors,
                                         int64_t count, nib_model **model);

/* Tensors and layers are in order of name, with numbers in order of value. */
NIB_API int64_t nib_tensor_count(const nib_model *model);
NIB_API nib_status nib_tensor_get(const nib_model *model, int64_t index, nib_tensor *info);
NIB_API nib_status nib_tensor_find(const nib_model *model, const char *name, int64_t *index);

/* Gives back the memory that reading this tensor took. Its data stays valid, and is read from the
 * file again on the next use. */
NIB_API nib_status nib_tensor_evict(const nib_model *model, int64_t index);

/* ---- Layers ---- */

typedef struct nib_layer_info {
    size_t size;
    const char *name;        /* without ".weight" or the like */
    const char *convention;  /* such as "plain", "compressed-tensors" or "gguf" */
    const char *unsupported; /* why it cannot be loaded, or NULL; the shape may then be zero */
    nib_encoding encoding;
    int32_t experts; /* 1 for a dense layer */
    int64_t n, k;
    int64_t bytes; /* in the checkpoint, with scales and bias */
    bool has_bias;
    nib_halves halves; /* of experts that hold both gate and up; for nib_weights_desc */
    /* How the config quantises the layer's input. The format is NONE if it does not, does not say,
     * or gives activations a zero point. */
    nib_encoding acts;
    uint32_t padding;
} nib_layer_info;

NIB_API int64_t nib_layer_count(const nib_model *model);
NIB_API nib_status nib_layer_get(const nib_model *model, int64_t index, nib_layer_info *info);

/* By the layer's name, or by the full name of its weight tensor.
 *
 * Experts that are stored apart, such as "mlp.experts.0.up_proj", are listed as dense layers. Their
 * name without the number, "mlp.experts.up_proj", finds them gathered into one layer of several
 * experts. That layer is not listed: its index is at or above nib_layer_count. Likewise,
 * "mlp.experts.gate_up_proj" finds gate_proj joined to up_proj, and "mlp.experts.w13" w1 to w3.
 * In GGUF, "blk.0.ffn_gate_up_exps" finds ffn_gate_exps joined to ffn_up_exps. */
NIB_API nib_status nib_layer_find(const nib_model *model, const char *name, int64_t *index);

/* The layers of a mixture of experts, whatever the checkpoint calls them. */
typedef struct nib_experts_info {
    size_t size;
    int64_t gate_up; /* [experts, 2 * width, hidden] */
    int64_t down;    /* [experts, hidden, width] */
    int64_t router;  /* [experts, hidden]; -1 if there is none */
} nib_experts_info;

/* `name` is the block's, such as "model.layers.0.mlp" or "blk.0". Checks that the shapes fit each
 * other. */
NIB_API nib_status nib_experts_find(const nib_model *model, const char *name,
                                    nib_experts_info *info);

/* Host memory, read-only, with every array aligned to its element type. Arrays point into the
 * mapped file where it holds the standard form, so free a layer before closing its model. Strides
 * are always filled in. The library allocates this structure, and may add fields at its end. */
typedef struct nib_layer {
    size_t size;
    const nib_matrix *weights;
    const void *bias; /* [n], or NULL */
    nib_format bias_type;
    /* The checkpoint's static activation scale, which multiplies, and the activation format that it
     * was calibrated for; 0 and NONE if there is none. */
    float input_scale;
    nib_format input_format;
} nib_layer;

/* `expert` is 0 for a dense layer. */
NIB_API nib_status nib_layer_load(const nib_model *model, int64_t index, int32_t expert,
                                  nib_layer **loaded);
NIB_API void nib_layer_free(nib_layer *loaded);

/* ---- Storing ---- */

/* They differ only for NVFP4. Every other format is in compressed-tensors' layout. */
typedef enum nib_storage {
    NIB_STORE_EXACT = 0,              /* as ModelOpt, which keeps the tensor scale itself */
    NIB_STORE_COMPRESSED_TENSORS = 1, /* with its reciprocal, and no row scales */
} nib_storage;

/* The tensors that hold `weights` in a checkpoint, as a model with no layers. They are named by
 * what follows the layer's name, such as "weight_scale", and may point into the arrays of
 * `weights`. Those are host memory, with row-major scales and one slice, as nib_unpack writes them.
 *
 * To write a large layer in pieces, leave `data` and `scales` NULL: their tensors then have shapes
 * but no data. Under a scale for each row and no zero points, each piece of rows gives the same
 * rows of every two-dimensional tensor. */
NIB_API nib_status nib_matrix_store(const nib_matrix *weights, nib_storage storage,
                                    nib_model **tensors);

typedef struct nib_stored_layer {
    size_t size;
    const char *name;        /* or any target of compressed-tensors, such as "Linear" */
    nib_encoding encoding;   /* a float or NONE for a layer that is left as it is */
    nib_format input_format; /* that its input_scale is for, or NONE */
} nib_stored_layer;

/* The quantization_config, as JSON, for `count` layers of layers[0].size bytes each. `length`
 * receives the length of the text, which is written if `capacity` is above that. */
NIB_API nib_status nib_config_store(const nib_stored_layer *layers, int64_t count,
                                    nib_storage storage, char *text, size_t capacity,
                                    size_t *length);

/* ---- The recipe by which `nibble quantize` and Python quantise a model ---- */

/* False for the name of an embedding, an output head, a router, a layer inside one, or a layer
 * that its model is known to keep in FP32. */
NIB_API bool nib_recipe_quantizes(const char *name);

/* Engines fuse some siblings into one matrix, so those share one NVFP4 tensor scale. The last words
 * of the names in this layer's family, such as "q_proj k_proj v_proj"; NULL if it stands alone. */
NIB_API const char *nib_recipe_fused(const char *name);

/* That tensor scale, from the largest magnitude in the family. */
NIB_API float nib_recipe_tensor_scale(float largest);

/* The integer group for layers with these values of K: the largest that divides them all, leaving
 * aside any that no group divides. */
NIB_API int32_t nib_recipe_group(const int64_t *k, int64_t count);

#ifdef __cplusplus
}
#endif
#endif
