#ifndef NIB_LLAMA_WEIGHTS_H
#define NIB_LLAMA_WEIGHTS_H

#include "ggml.h"
#include "nibble.h"

#include <mutex>

// A tensor, which is held packed, or plain as ggml lays it out, or both. The tensor's `data` is the
// place for the plain form, and takes no memory until something that is not Nibble's needs it.
class Weights {
  public:
    // 0 if Nibble cannot multiply the tensor.
    static size_t packed_size(const ggml_tensor *tensor);

    // `memory` has that size.
    Weights(const ggml_tensor *tensor, void *memory);
    ~Weights();

    // Packs all of the tensor's bytes.
    void set(const void *data);

    // Makes the plain form, for ggml to read. Contexts may call this at once.
    void share();

    // The same, for ggml to change. The packed form is given up.
    void surrender();

    // For MUL_MAT or MUL_MAT_ID. Null if there is no packed form.
    const nib_op *op(ggml_op kind) const { return kind == GGML_OP_MUL_MAT ? dense : indexed; }

  private:
    void drop_packed();

    const ggml_tensor tensor;
    void *const memory;
    nib_weights *packed = nullptr;
    nib_op *dense = nullptr, *indexed = nullptr;
    std::mutex lock;
    bool has_plain = false;
};

// ggml has no way to report a failure of a buffer or an operation.
inline void require(nib_status status) {
    if (status != NIB_OK)
        GGML_ABORT("nibble: %s", nib_last_error());
}

#endif
