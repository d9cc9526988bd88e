#include "weights.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

namespace {

// The two libraries name types alike, but for case.
nib_format format_of(ggml_type type) {
    std::string name = ggml_type_name(type);
    for (char &letter : name)
        letter = char(std::tolower(letter));
    nib_format format;
    bool is_known = ggml_is_quantized(type) && nib_format_parse(name.c_str(), &format) == NIB_OK;
    return is_known ? format : NIB_FORMAT_NONE;
}

nib_weights_desc desc_of(const ggml_tensor &tensor) {
    int32_t experts = int32_t(std::min<int64_t>(tensor.ne[2], INT32_MAX));
    return {sizeof(nib_weights_desc),
            NIB_CPU,
            {format_of(tensor.type)},
            {NIB_Q8_1},
            experts,
            tensor.ne[1],
            tensor.ne[0]};
}

nib_matrix matrix_of(const ggml_tensor &tensor, const void *data, int64_t expert) {
    nib_format format = format_of(tensor.type);
    bool is_fp4 = format == NIB_MXFP4 || format == NIB_NVFP4;
    nib_matrix matrix = {sizeof matrix,
                         {format},
                         is_fp4 ? NIB_SCALES_GGUF : NIB_SCALES_ROW_MAJOR,
                         tensor.ne[1],
                         tensor.ne[0]};
    matrix.data = const_cast<char *>(static_cast<const char *>(data)) + expert * tensor.nb[2];
    return matrix;
}

// ggml has no threads while a model loads. These last for one tensor, so that none is left over.
void in_threads(int threads, int64_t count, const std::function<void(int64_t)> &task) {
    std::atomic<int64_t> next{0};
    auto drain = [&] {
        for (int64_t index; (index = next++) < count;)
            task(index);
    };
    std::vector<std::thread> helpers;
    while (int64_t(helpers.size()) + 1 < std::min<int64_t>(threads, count))
        helpers.emplace_back(drain);
    drain();
    for (std::thread &helper : helpers)
        helper.join();
}

void parallel_for(void *threads, void (*task)(void *, int64_t), void *argument, int64_t count) {
    in_threads(*static_cast<int *>(threads), count, [=](int64_t index) { task(argument, index); });
}

// One for each megabyte, within what the process may use.
int threads_to_pack(const ggml_tensor &tensor) {
    nib_weights_desc desc = desc_of(tensor);
    nib_plan plan = {sizeof plan};
    require(nib_plan_for(&desc, nullptr, 1, &plan));
    return int(std::clamp<size_t>(ggml_nbytes(&tensor) >> 20, 1, std::min(plan.threads, 16)));
}

} // namespace

size_t Weights::packed_size(const ggml_tensor *tensor) {
    nib_weights_desc desc = desc_of(*tensor);
    nib_matrix matrix = matrix_of(*tensor, nullptr, 0);
    size_t size, plain;
    bool fits = desc.weights.format && tensor->ne[3] == 1 && !ggml_is_empty(tensor) &&
                ggml_is_contiguous(tensor) && nib_packed_size(&desc, &size) == NIB_OK &&
                nib_matrix_bytes(&matrix, &plain, nullptr) == NIB_OK && plain == tensor->nb[2];
    return fits ? size : 0;
}

Weights::Weights(const ggml_tensor *tensor, void *memory) : tensor(*tensor), memory(memory) {}

Weights::~Weights() { drop_packed(); }

void Weights::drop_packed() {
    nib_op_destroy(dense);
    nib_op_destroy(indexed);
    nib_weights_destroy(packed);
    dense = indexed = nullptr;
    packed = nullptr;
}

void Weights::set(const void *data) {
    std::lock_guard<std::mutex> guard(lock);
    drop_packed();
    nib_weights_desc desc = desc_of(tensor);
    require(nib_weights_create(&desc, memory, packed_size(&tensor), &packed));

    // The threads share the experts, or else the rows.
    int threads = threads_to_pack(tensor), threads_for_rows = desc.experts > 1 ? 1 : threads;
    const nib_threads for_rows = {threads_for_rows, parallel_for, &threads_for_rows};
    require(nib_weights_set_threads(packed, &for_rows));
    in_threads(threads, desc.experts, [&](int64_t expert) {
        nib_matrix matrix = matrix_of(tensor, data, expert);
        require(nib_pack(packed, int32_t(expert), &matrix, nullptr, nullptr));
    });

    nib_options options = {sizeof options, NIB_F32, NIB_INDEXED};
    options.cpu_threads = 1; // each run brings ggml's
    require(nib_prepare(packed, &options, &indexed));
    options.layout = NIB_DENSE;
    if (desc.experts == 1)
        require(nib_prepare(packed, &options, &dense));
    if (has_plain)
        std::memcpy(tensor.data, data, ggml_nbytes(&tensor));
}

void Weights::share() {
    std::lock_guard<std::mutex> guard(lock);
    for (int32_t expert = 0; packed && !has_plain && expert < tensor.ne[2]; expert++) {
        std::vector<float> ones(tensor.ne[1]);
        nib_matrix matrix = matrix_of(tensor, tensor.data, expert);
        matrix.row_scales = ones.data();
        require(nib_unpack(packed, expert, &matrix, nullptr));
    }
    has_plain = true;
}

void Weights::surrender() {
    share();
    drop_packed();
}
