#ifndef NIB_TESTS_BUFFER_TYPE_H
#define NIB_TESTS_BUFFER_TYPE_H

#include "ggml-cpu.h"

#include <cstring>

// As llama.cpp finds it.
inline ggml_backend_buffer_type_t nibble_buffer_type() {
    auto list =
        reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
            ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
    for (auto *type = list(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0)); *type; type++)
        if (!strcmp(ggml_backend_buft_name(*type), "CPU_NIBBLE"))
            return *type;
    GGML_ABORT("the plug-in is not loaded");
}

#endif
