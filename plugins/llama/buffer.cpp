// A buffer reserves twice its size. ggml places tensors in the first half, which mostly stays
// untouched, and each one's packed form lies at the same offset in the second.
#include "plugin.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <list>
#include <string>
#include <sys/mman.h>

namespace {

constexpr size_t CACHE_LINE = 64, HUGE_PAGE = 2 << 20;

struct Buffer {
    char *base;
    size_t half;
    std::list<Weights> tensors;
};

Buffer &context_of(ggml_backend_buffer_t buffer) { return *static_cast<Buffer *>(buffer->context); }

// llama.cpp keeps the whole model file mapped, so packed weights would count twice. A read-only
// shared mapping loses nothing by this: pages that are still needed come back from the page cache.
void release_file_under(const void *data) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        void *start, *end;
        char access[5];
        if (std::sscanf(line.c_str(), "%p-%p %4s", &start, &end, access) == 3 && start <= data &&
            data < end && !std::strcmp(access, "r--s"))
            madvise(start, static_cast<char *>(end) - static_cast<char *>(start), MADV_DONTNEED);
    }
}

ggml_status init_tensor(ggml_backend_buffer_t buffer, ggml_tensor *tensor) {
    Buffer &context = context_of(buffer);
    bool packs = !tensor->view_src && Weights::packed_size(tensor);
    void *memory = static_cast<char *>(tensor->data) + context.half;
    tensor->extra = packs ? &context.tensors.emplace_back(tensor, memory) : nullptr;
    return GGML_STATUS_SUCCESS;
}

void set_tensor(ggml_backend_buffer_t, ggml_tensor *tensor, const void *data, size_t offset,
                size_t size) {
    Weights *weights = weights_under(tensor);
    if (weights && !tensor->view_src && size == ggml_nbytes(tensor)) {
        release_file_under(data); // first too, since llama.cpp has read it all ahead
        weights->set(data);
        release_file_under(data);
        return;
    }
    if (weights)
        weights->surrender();
    std::memcpy(static_cast<char *>(tensor->data) + offset, data, size);
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor *tensor, void *data, size_t offset,
                size_t size) {
    if (Weights *weights = weights_under(tensor))
        weights->share();
    std::memcpy(data, static_cast<const char *>(tensor->data) + offset, size);
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    for (Weights &weights : context_of(buffer).tensors)
        weights.surrender();
    std::memset(context_of(buffer).base, value, buffer->size);
}

void free_buffer(ggml_backend_buffer_t buffer) {
    Buffer *context = &context_of(buffer);
    context->tensors.clear();
    munmap(context->base, 2 * context->half);
    delete context;
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    size_t half = GGML_PAD(size, HUGE_PAGE);
    void *base = mmap(nullptr, 2 * half, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return nullptr;
    auto *context = new Buffer{static_cast<char *>(base), half};
    madvise(context->base + half, size, MADV_HUGEPAGE);

    ggml_backend_buffer_i calls = {};
    calls.free_buffer = free_buffer;
    calls.get_base = [](ggml_backend_buffer_t buffer) -> void * { return context_of(buffer).base; };
    calls.init_tensor = init_tensor;
    calls.set_tensor = set_tensor;
    calls.get_tensor = get_tensor;
    calls.clear = clear;
    return ggml_backend_buffer_init(type, calls, context, size);
}

// It does not claim to be host memory, or other back ends would read the plain form unasked.
ggml_backend_buffer_type describe_type() noexcept {
    ggml_backend_buffer_type type = {};
    type.iface.get_name = [](ggml_backend_buffer_type_t) { return "CPU_NIBBLE"; };
    type.iface.alloc_buffer = alloc_buffer;
    type.iface.get_alignment = [](ggml_backend_buffer_type_t) { return CACHE_LINE; };
    type.iface.get_alloc_size = [](ggml_backend_buffer_type_t, const ggml_tensor *tensor) {
        return std::max(ggml_nbytes(tensor), Weights::packed_size(tensor));
    };
    return type;
}

} // namespace

ggml_backend_buffer_type *nibble_buffer_type() {
    static ggml_backend_buffer_type type = describe_type();
    return &type;
}

Weights *weights_under(const ggml_tensor *tensor) {
    if (tensor && tensor->view_src)
        tensor = tensor->view_src;
    bool is_ours = tensor && tensor->buffer && tensor->buffer->buft == nibble_buffer_type();
    return is_ours ? static_cast<Weights *>(tensor->extra) : nullptr;
}
