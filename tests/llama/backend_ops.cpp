// ggml's own cases of MUL_MAT and MUL_MAT_ID, with its reference, tolerances and guard tensors.
// test-backend-ops never uses an extra buffer type, so this includes it, and moves each case's
// quantised weights into Nibble's just before the comparison.
#include "buffer_type.h"
#include "nibble.h"

#include <algorithm>
#include <dlfcn.h>

// Quantising the largest cases to the IQ types would take many minutes each. So blocks repeat, with
// a prime period, and no row is like a near one. The cases pass each block as a row.
static size_t quantize_and_repeat(ggml_type type, const float *from, void *to, int64_t start,
                                  int64_t rows, int64_t cols, const float *importances) {
    const int64_t period = 4093;
    size_t bytes = ggml_row_size(type, cols);
    ggml_quantize_chunk(type, from, to, start, std::min(rows, period), cols, importances);
    char *first = static_cast<char *>(to) + start / cols * bytes;
    for (int64_t row = period; row < rows; row++)
        memcpy(first + row * bytes, first + (row - period) * bytes, bytes);
    return rows * bytes;
}

static bool compare_with_packed_weights(ggml_backend_t tested, ggml_backend_t reference,
                                        ggml_cgraph *graph, ggml_backend_eval_callback callback,
                                        void *data, const ggml_tensor *const *nodes, size_t count);

#define ggml_backend_compare_graph_backend compare_with_packed_weights
#define ggml_quantize_chunk quantize_and_repeat
#define main test_backend_ops
#include "test-backend-ops.cpp"
#undef main
#undef ggml_backend_compare_graph_backend

static std::atomic<long> runs;
static std::set<std::string> types_run;
static long cases_run;

// The plug-in binds to this one.
extern "C" nib_status nib_run(const nib_op *op, const nib_run_args *args) {
    runs++;
    return reinterpret_cast<decltype(nib_run) *>(dlsym(RTLD_NEXT, "nib_run"))(op, args);
}

// The reference gets its weights back out of the buffer, so they must be the same bytes.
static ggml_backend_buffer_ptr move_to_nibble(ggml_cgraph *graph, ggml_tensor *weights) {
    ggml_backend_buffer_type_t type = nibble_buffer_type();
    ggml_backend_buffer_ptr buffer(
        ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, weights)));
    const void *original = weights->data;
    std::vector<char> back(ggml_nbytes(weights));
    weights->buffer = nullptr;
    weights->data = nullptr;
    ggml_backend_tensor_alloc(buffer.get(), weights, ggml_backend_buffer_get_base(buffer.get()));
    ggml_backend_tensor_set(weights, original, 0, back.size());
    ggml_backend_tensor_get(weights, back.data(), 0, back.size());
    GGML_ASSERT(!memcmp(back.data(), original, back.size()));
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++)
        if (ggml_tensor *view = ggml_graph_node(graph, i); view->view_src == weights) {
            view->buffer = nullptr;
            ggml_backend_view_init(view);
        }
    return buffer;
}

static bool compare_with_packed_weights(ggml_backend_t tested, ggml_backend_t reference,
                                        ggml_cgraph *graph, ggml_backend_eval_callback callback,
                                        void *data, const ggml_tensor *const *nodes, size_t count) {
    std::vector<ggml_backend_buffer_ptr> buffers;
    ggml_type type = GGML_TYPE_F32;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor *node = ggml_graph_node(graph, i);
        if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID)
            continue;
        ggml_tensor *weights = node->src[0]->view_src ? node->src[0]->view_src : node->src[0];
        if (ggml_is_quantized(weights->type) && weights->op == GGML_OP_NONE &&
            ggml_backend_buffer_is_host(weights->buffer)) {
            buffers.push_back(move_to_nibble(graph, weights));
            type = weights->type;
        }
    }
    long before = runs;
    bool agree =
        ggml_backend_compare_graph_backend(tested, reference, graph, callback, data, nodes, count);
    if (runs > before) {
        cases_run++;
        types_run.insert(ggml_type_name(type));
    }
    return agree;
}

// The argument is a pattern for the cases' parameters.
int main(int, char **argv) {
    ggml_backend_ptr backend(ggml_backend_cpu_init());
    ggml_backend_cpu_set_n_threads(backend.get(), 2);
    bool passed = test_backend(backend.get(), ggml_backend_get_device(backend.get()), MODE_TEST,
                               "MUL_MAT,MUL_MAT_ID", argv[1], create_printer(CONSOLE).get(),
                               nullptr, 1, true);
    printf("Nibble ran %ld cases, of types", cases_run);
    for (const std::string &type : types_run)
        printf(" %s", type.c_str());
    printf("\n");
    return !passed;
}
