// Joins ggml-cpu's list of extra buffer types as the library loads, or says why not.
#include "plugin.h"

#include "ggml-backend.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>
#include <string>
#include <vector>

// These tell whether the program has a ggml at all.
#pragma weak ggml_version
#pragma weak ggml_commit

void (*wait_for_threads)(ggml_threadpool *);

namespace {

using buffer_types = std::vector<ggml_backend_buffer_type_t>;

bool has_joined;

template <typename Function> Function *find(void *library, const char *name) {
    return reinterpret_cast<Function *>(dlsym(library, name));
}

// The interfaces that the plug-in uses are private, and change within a version. A commit can be
// compared only if both sides know theirs.
std::string ggml_mismatch() {
    std::string built = BUILT_FOR_COMMIT, running = ggml_commit();
    running.resize(std::strspn(running.c_str(), "0123456789abcdef"));
    if (!std::strcmp(ggml_version(), BUILT_FOR_VERSION) &&
        (built.empty() || !built.compare(0, running.size(), running)))
        return "";
    return "it was built for ggml " BUILT_FOR_VERSION " (" +
           (built.empty() ? "unknown" : built.substr(0, 7)) + "), but this is " + ggml_version() +
           " (" + ggml_commit() + "); build it against this llama.cpp's source";
}

// The CPU back end is either linked to the program, or one of several that ggml loads by name.
ggml_backend_reg_t cpu_backend() {
    if (auto *linked = find<ggml_backend_reg_t()>(RTLD_DEFAULT, "ggml_backend_cpu_reg"))
        return linked();
    if (!dlsym(RTLD_DEFAULT, "ggml_backend_load_all"))
        return nullptr;
    if (!ggml_backend_reg_count())
        ggml_backend_load_all();
    return ggml_backend_reg_by_name("CPU");
}

// llama.cpp sees a copy of the list, which is made when it first asks.
bool is_offered(ggml_backend_reg_t cpu) {
    auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
    ggml_backend_buffer_type_t *type = list(nibble_buffer_type()->device);
    while (*type && *type != nibble_buffer_type())
        type++;
    return *type;
}

// Returns the reason for a failure.
std::string join(const nib_plan &plan) {
    if (!ggml_version || !ggml_commit)
        return std::string(program_invocation_short_name) + " has no shared ggml library";
    if (std::string mismatch = ggml_mismatch(); !mismatch.empty())
        return mismatch;
    if (std::strcmp(plan.route, "int8") != 0)
        return "without AVX2, ggml's own kernels are faster";
    ggml_backend_reg_t cpu = cpu_backend();
    Dl_info file;
    if (!cpu || cpu->api_version != GGML_BACKEND_API_VERSION ||
        !dladdr(reinterpret_cast<void *>(cpu->iface.get_name), &file))
        return "ggml has no CPU back end of the version that it was built for";
    void *library = dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    auto *extra_types =
        find<buffer_types &()>(library, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
    wait_for_threads = find<void(ggml_threadpool *)>(library, "ggml_barrier");
    if (!extra_types || !wait_for_threads)
        return std::string(file.dli_fname) + " hides its list of buffer types";

    // The first type to accept a tensor gets it. AMX's stays ahead, as Nibble has no such kernels.
    nibble_buffer_type()->device = ggml_backend_reg_dev_get(cpu, 0);
    nibble_buffer_type()->context = operations();
    buffer_types &types = extra_types();
    auto is_repack = [](auto type) {
        return !std::strcmp(ggml_backend_buft_name(type), "CPU_REPACK");
    };
    types.insert(std::find_if(types.begin(), types.end(), is_repack), nibble_buffer_type());
    return is_offered(cpu) ? "" : "ggml has already listed its buffer types; use LD_PRELOAD";
}

__attribute__((constructor)) void load() {
    nib_weights_desc desc = {sizeof desc, NIB_CPU, {NIB_Q4_0}, {NIB_Q8_1}, 1, 32, 32};
    nib_plan plan = {sizeof plan};
    std::string failure = nib_plan_for(&desc, nullptr, 1, &plan) ? nib_last_error() : join(plan);
    has_joined = failure.empty();
    if (has_joined)
        std::fprintf(stderr, "nibble %s: loaded into ggml %s, at the %s level\n", nib_version(),
                     ggml_version(), nib_cpu_level_name(plan.cpu_level));
    else
        std::fprintf(stderr, "nibble %s: not loaded: %s\n", nib_version(), failure.c_str());
}

} // namespace

// For GGML_BACKEND_PATH, which expects a back end. This one has no devices.
extern "C" NIB_API ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg backend = {GGML_BACKEND_API_VERSION};
    backend.iface.get_name = [](ggml_backend_reg_t) { return "Nibble"; };
    backend.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{0}; };
    return has_joined ? &backend : nullptr;
}
