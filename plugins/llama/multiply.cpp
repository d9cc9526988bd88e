// MUL_MAT and MUL_MAT_ID, on ggml's threads.
#include "plugin.h"

#include "traits.h"

#include <atomic>
#include <cstring>

// ggml-cpu has these too, but may have been loaded with its symbols hidden.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace {

// Every thread enters an operation. The first makes the run, and the others serve its loops, each
// between two barriers. A last barrier with no task lets them go. This lies in ggml's work buffer,
// so each context has its own.
class alignas(64) Crew {
  public:
    static void parallel_for(void *params, void (*task)(void *, int64_t), void *argument,
                             int64_t count) {
        if (count == 1)
            return task(argument, 0);
        const auto *leader = static_cast<const ggml_compute_params *>(params);
        Crew *crew = of(leader);
        crew->task = task;
        crew->argument = argument;
        crew->count = count;
        crew->next = 0;
        serve(leader);
    }

    static void dismiss(const ggml_compute_params *params) {
        of(params)->task = nullptr;
        serve(params);
    }

    // False if there was no loop.
    static bool serve(const ggml_compute_params *params) {
        Crew *crew = of(params);
        wait_for_threads(params->threadpool);
        if (!crew->task)
            return false;
        for (int64_t index; (index = crew->next++) < crew->count;)
            crew->task(crew->argument, index);
        wait_for_threads(params->threadpool);
        return true;
    }

    // The run's workspace follows it.
    static Crew *of(const ggml_compute_params *params) {
        char *work = static_cast<char *>(params->wdata);
        return reinterpret_cast<Crew *>(work + -reinterpret_cast<uintptr_t>(work) % alignof(Crew));
    }

  private:
    void (*task)(void *, int64_t);
    void *argument;
    int64_t count;
    std::atomic<int64_t> next;
};

// Whether Nibble can do this with packed weights, whose own type and shape are another question.
bool has_runnable_form(const ggml_tensor *node) {
    if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID)
        return false;
    const ggml_tensor *w = node->src[0], *x = node->src[1], *ids = node->src[2];
    if (w->view_src || x->type != GGML_TYPE_F32 || x->nb[0] != sizeof(float) ||
        x->nb[1] < x->ne[0] * sizeof(float) || node->type != GGML_TYPE_F32 ||
        !ggml_is_contiguous(node))
        return false;
    if (node->op == GGML_OP_MUL_MAT)
        return w->ne[2] == 1;
    return (x->ne[1] == 1 || x->ne[1] == ids->ne[0]) && ids->nb[0] == sizeof(int32_t) &&
           ids->nb[1] >= ids->ne[0] * sizeof(int32_t);
}

// Null for an operation that stays with ggml.
const nib_op *op_for(const ggml_tensor *node) {
    const Weights *weights = weights_under(node->src[0]);
    return weights && has_runnable_form(node) ? weights->op(node->op) : nullptr;
}

// X is [K, rows, planes, samples]. One run takes it all if its rows are evenly spaced, and else
// each plane has a run. With experts, a plane is a token.
struct Runs {
    int64_t count, x_rows, x_stride, m;

    explicit Runs(const ggml_tensor *node) {
        const ggml_tensor *x = node->src[1];
        size_t stride = x->ne[1] == 1 && x->ne[2] > 1 ? x->nb[2] : x->nb[1];
        bool is_even = stride >= x->ne[0] * sizeof(float) &&
                       (x->ne[2] == 1 || x->nb[2] == x->ne[1] * stride) &&
                       (x->ne[3] == 1 || x->nb[3] == x->ne[2] * x->ne[1] * stride);
        count = is_even ? 1 : x->ne[2] * x->ne[3];
        x_rows = ggml_nrows(x) / count;
        x_stride = int64_t(is_even ? stride : x->nb[1]);
        m = ggml_nrows(node) / count;
    }
};

// Nibble leaves a row with no expert alone, and ggml gives it zeros.
void clear_skipped_rows(ggml_tensor *node) {
    const ggml_tensor *ids = node->src[2];
    char *y = static_cast<char *>(node->data);
    for (int64_t token = 0; token < ids->ne[1]; token++) {
        const char *row = static_cast<const char *>(ids->data) + token * ids->nb[1];
        for (int64_t slot = 0; slot < ids->ne[0]; slot++, y += node->nb[1]) {
            int32_t id = reinterpret_cast<const int32_t *>(row)[slot];
            GGML_ASSERT(id < node->src[0]->ne[2]);
            if (id < 0)
                std::memset(y, 0, node->nb[1]);
        }
    }
}

void run(const nib_op *op, ggml_compute_params *params, ggml_tensor *node) {
    const ggml_tensor *x = node->src[1], *ids = node->src[2];
    const Runs runs(node);
    const nib_threads threads = {params->nth, Crew::parallel_for, params};
    nib_matrix input = {sizeof input, {NIB_F32}, NIB_SCALES_ROW_MAJOR, runs.x_rows, x->ne[0]};
    input.data_stride = runs.x_stride;
    nib_run_args args = {sizeof args, runs.m, &input};
    args.threads = &threads;
    args.workspace = Crew::of(params) + 1;
    args.workspace_bytes = params->wsize - 2 * sizeof(Crew);
    if (node->op == GGML_OP_MUL_MAT_ID) {
        args.top_k = int32_t(ids->ne[0] / x->ne[1]);
        args.routing_cols = ids->ne[0];
        args.routing_stride = int64_t(ids->nb[1]);
        clear_skipped_rows(node);
    }
    for (int64_t i = 0; i < runs.count; i++) {
        input.data =
            static_cast<char *>(x->data) + i % x->ne[2] * x->nb[2] + i / x->ne[2] * x->nb[3];
        args.y = static_cast<char *>(node->data) + i * runs.m * node->nb[1];
        if (args.routing_cols)
            args.routing = static_cast<char *>(ids->data) + i * ids->nb[1];
        require(nib_run(op, &args));
    }
}

bool only_makes_a_view(ggml_op op) {
    return op == GGML_OP_NONE || op == GGML_OP_VIEW || op == GGML_OP_RESHAPE ||
           op == GGML_OP_PERMUTE || op == GGML_OP_TRANSPOSE;
}

class Operations : public ggml::cpu::extra_buffer_type, ggml::cpu::tensor_traits {
    // llama.cpp asks with a stand-in for the weights, to choose their buffer. Whatever it later
    // does with weights that are here can be done, if only by ggml.
    bool supports_op(ggml_backend_dev_t, const ggml_tensor *node) override {
        for (const ggml_tensor *source : node->src)
            if (source && source->buffer && source->buffer->buft == nibble_buffer_type() &&
                (source->data || source->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS))
                return true;
        size_t size = has_runnable_form(node) ? Weights::packed_size(node->src[0]) : 0;
        return size && size <= ggml_nbytes(node->src[0]) / 20 * 21;
    }

    tensor_traits *get_tensor_traits(const ggml_tensor *node) override {
        for (const ggml_tensor *source : node->src)
            if (weights_under(source))
                return this;
        return nullptr;
    }

    // ggml asks this of every operation before it starts its threads, so it is the time to give
    // it the weights that it will read itself.
    bool work_size(int, const ggml_tensor *node, size_t &size) override {
        if (only_makes_a_view(node->op))
            return false;
        if (Weights *written = weights_under(node))
            written->surrender();
        const nib_op *op = op_for(node);
        if (!op) {
            for (const ggml_tensor *source : node->src)
                if (Weights *weights = weights_under(source))
                    weights->share();
            return false;
        }
        require(nib_workspace_size(op, ggml_nrows(node), &size));
        size += 2 * sizeof(Crew);
        return true;
    }

    bool compute_forward(ggml_compute_params *params, ggml_tensor *node) override {
        const nib_op *op = op_for(node);
        if (!op)
            return false;
        if (params->ith == 0) {
            run(op, params, node);
            Crew::dismiss(params);
        } else {
            while (Crew::serve(params)) {
            }
        }
        return true;
    }
};

} // namespace

// Never destroyed, since ggml may use it while the program exits.
void *operations() { return static_cast<ggml::cpu::extra_buffer_type *>(new Operations); }
