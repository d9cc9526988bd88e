// What ggml's own cases leave out: weights that ggml must read or change itself, and contexts that
// share weights at once. Each graph runs on plain weights and on Nibble's.
#include "buffer_type.h"

#include "ggml-alloc.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"

#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <thread>
#include <vector>

namespace {

constexpr int N = 96, K = 512;
using floats = std::vector<float>;
using builder = std::function<ggml_tensor *(ggml_context *, ggml_tensor *w, ggml_tensor *x)>;

floats random_floats(size_t count, unsigned seed) {
    std::mt19937 generator(seed);
    std::normal_distribution<float> normal;
    floats values(count);
    for (float &value : values)
        value = normal(generator);
    return values;
}

ggml_context_ptr new_context() { return ggml_context_ptr(ggml_init({1 << 20, nullptr, true})); }

struct Model {
    ggml_context_ptr context = new_context();
    ggml_tensor *w = ggml_new_tensor_2d(context.get(), GGML_TYPE_Q8_0, K, N);
    ggml_backend_buffer_ptr buffer;

    explicit Model(ggml_backend_buffer_type_t type)
        : buffer(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), type)) {
        set_rows(0, N, 1);
    }

    void set_rows(int first, int count, unsigned seed) const {
        std::vector<char> bytes(count * w->nb[1]);
        ggml_quantize_chunk(w->type, random_floats(count * K, seed).data(), bytes.data(), 0, count,
                            K, nullptr);
        ggml_backend_tensor_set(w, bytes.data(), first * w->nb[1], bytes.size());
    }

    floats run(const builder &build, int rows = 3, int threads = 2) const {
        ggml_context_ptr work = new_context();
        ggml_tensor *x = ggml_new_tensor_2d(work.get(), GGML_TYPE_F32, K, rows);
        ggml_tensor *y = build(work.get(), w, x);
        ggml_cgraph *graph = ggml_new_graph(work.get());
        ggml_build_forward_expand(graph, y);
        ggml_backend_ptr backend(ggml_backend_cpu_init());
        ggml_backend_cpu_set_n_threads(backend.get(), threads);
        ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(work.get(), backend.get()));
        ggml_backend_tensor_set(x, random_floats(rows * K, 2).data(), 0, ggml_nbytes(x));
        GGML_ASSERT(ggml_backend_supports_op(backend.get(), y));
        GGML_ASSERT(ggml_backend_graph_compute(backend.get(), graph) == GGML_STATUS_SUCCESS);
        const float *values = static_cast<float *>(y->data);
        return floats(values, values + ggml_nelements(y));
    }
};

int failures;

// Sums are of the order of 20, and both sides quantise X alike.
void expect_close(const char *name, const floats &got, const floats &want) {
    bool agree = got.size() == want.size();
    for (size_t i = 0; agree && i < got.size(); i++)
        agree = std::fabs(got[i] - want[i]) < 0.05F;
    std::printf("%s: %s\n", name, agree ? "ok" : "FAIL");
    failures += !agree;
}

void compare(const char *name, const std::function<floats(const Model &)> &use) {
    expect_close(name, use(Model(nibble_buffer_type())),
                 use(Model(ggml_backend_cpu_buffer_type())));
}

floats in_three_contexts(const Model &model) {
    floats results[3], all;
    std::vector<std::thread> contexts;
    for (int i = 0; i < 3; i++)
        contexts.emplace_back([&, i] {
            for (int round = 0; round < 10; round++)
                results[i] = model.run(ggml_mul_mat, 1 + 20 * i, 3 - i);
        });
    for (int i = 0; i < 3; i++) {
        contexts[i].join();
        all.insert(all.end(), results[i].begin(), results[i].end());
    }
    return all;
}

} // namespace

int main() {
    compare("three contexts", in_three_contexts);
    compare("a view of some rows", [](const Model &model) {
        return model.run([](ggml_context *context, ggml_tensor *w, ggml_tensor *x) {
            return ggml_mul_mat(context, ggml_view_2d(context, w, K, 7, w->nb[1], 5 * w->nb[1]), x);
        });
    });
    compare("another operation", [](const Model &model) {
        return model.run([](ggml_context *context, ggml_tensor *w, ggml_tensor *) {
            return ggml_cast(context, w, GGML_TYPE_F32);
        });
    });
    compare("new weights", [](const Model &model) {
        model.set_rows(0, N, 3);
        return model.run(ggml_mul_mat);
    });
    compare("some new rows", [](const Model &model) {
        model.set_rows(40, 9, 3);
        return model.run(ggml_mul_mat);
    });
    compare("weights that a graph overwrites", [](const Model &model) {
        auto overwrite = [](ggml_context *context, ggml_tensor *w, ggml_tensor *x) {
            return ggml_mul_mat(context, ggml_cpy(context, x, w), x);
        };
        model.run(overwrite, N);
        return model.run(ggml_mul_mat);
    });
    return failures;
}
