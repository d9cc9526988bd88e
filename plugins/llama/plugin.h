// Nibble as one of the extra buffer types of ggml's CPU back end. llama.cpp puts the weights that
// it accepts into its buffers, and ggml's threads then offer it every operation on them.
#ifndef NIB_LLAMA_PLUGIN_H
#define NIB_LLAMA_PLUGIN_H

#include "weights.h"

#include "ggml-backend-impl.h"

// load.cpp: ggml-cpu's private barrier.
extern void (*wait_for_threads)(ggml_threadpool *);

// buffer.cpp. Its `device` and `context` are set when the plug-in loads.
ggml_backend_buffer_type *nibble_buffer_type();

// Of a tensor in one of those buffers, or of the tensor that it is a view of. Else null.
Weights *weights_under(const ggml_tensor *tensor);

// multiply.cpp: the ggml::cpu::extra_buffer_type that accepts and runs operations.
void *operations();

#endif
