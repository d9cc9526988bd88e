#include "fake_cuda.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/base.h"
#include "cuda/driver.h"
#include "cuda/nvrtc.h"
#include "faults.h"
#include "plan/plan.h"

static nib_target device; /* its index too */
static unsigned long long context_id;
static nib_target memory_device;
static bool is_geforce;
static int nvrtc_12, nvrtc_13, opened_version;
static _Atomic char architecture[16];
static atomic_int resources, waits;
static char handle; /* of every library, context, module and function */

void fake_cuda_start(nib_target target) {
    device = memory_device = target;
    context_id++;
    is_geforce = false;
    fake_cuda_install_nvrtc(12090, 0);
    setenv("NIBBLE_CACHE_DIR", "/dev/null", 1);
}

void fake_cuda_move_memory(nib_target target) { memory_device = target; }

void fake_cuda_install_nvrtc(int twelve, int thirteen) {
    nvrtc_12 = twelve, nvrtc_13 = thirteen;
    memset(nvrtc_libraries, 0, sizeof nvrtc_libraries);
}

void fake_cuda_name_geforce(bool geforce) { is_geforce = geforce; }

const char *fake_cuda_architecture(void) { return (const char *)architecture; }

int fake_cuda_resources(void) { return resources; }

int fake_cuda_waits(void) { return waits; }

static void count_resource(int change) {
    atomic_fetch_add_explicit(&resources, change, memory_order_relaxed);
}

/* ---- Functions ignore the parameters after those that they name ---- */

static int succeed(void) { return 0; }
static int driver_call(void) { return fault_strikes(FAULT_CUDA) ? DRIVER_OUT_OF_MEMORY : 0; }
static int compiler_call(void) { return fault_strikes(FAULT_CUDA) ? NVRTC_OUT_OF_MEMORY : 0; }

#define ANSWER(call, to, value) (call() ?: (*(to) = (value), 0))

static int give_handle(void **to) { return ANSWER(driver_call, to, &handle); }
static int give_zero(int *to) { return ANSWER(driver_call, to, 0); }

/* The library remembers each index's facts, so a GeForce card has another. */
static int give_device(int *to) { return ANSWER(driver_call, to, (int)device + 1000 * is_geforce); }

static int give_name(char *to, int bytes) {
    snprintf(to, (size_t)bytes, is_geforce ? "NVIDIA GeForce RTX" : "NVIDIA");
    return driver_call();
}

/* It cannot fail, as nib_free has no way to report that. */
static int give_context(void **to) { return ANSWER(succeed, to, &handle); }

static int give_context_id(void *context, unsigned long long *to) {
    (void)context;
    return ANSWER(driver_call, to, context_id);
}

static int give_pointer_fact(void *to, int attribute, const void *pointer) {
    if (attribute == POINTER_DEVICE_INDEX)
        return ANSWER(succeed, (int *)to, (int)memory_device);
    return ANSWER(succeed, (const void **)to, pointer);
}

static int give_error_text(int error, const char **to) {
    (void)error;
    *to = "out of memory";
    return 0;
}

static int give_attribute(int *to, int attribute) {
    const profile *gpu = profile_serving((int)device) ?: profile_at(0);
    const int values[] = {
        [DEVICE_CLOCK_KHZ] = (int)(gpu->clock_hz / 1e3),
        [DEVICE_MULTIPROCESSORS] = gpu->multiprocessors,
        [DEVICE_MEMORY_CLOCK_KHZ] = (int)(gpu->bytes_per_second / 1e6),
        [DEVICE_MEMORY_BUS_BITS] = 4000,
        [DEVICE_CAPABILITY_MAJOR] = (int)device / 10,
        [DEVICE_CAPABILITY_MINOR] = (int)device % 10,
        [DEVICE_SMEM_PER_SM] = gpu->smem_per_sm,
        [DEVICE_SMEM_PER_BLOCK_OPT_IN] = gpu->smem_per_block,
    };
    return ANSWER(driver_call, to, values[attribute]);
}

int __real_posix_memalign(void **to, size_t unit, size_t bytes);

static int allocate_pinned(void **to, size_t bytes) {
    return driver_call() ?: __real_posix_memalign(to, 256, bytes);
}

static int allocate(void **to, size_t bytes) {
    int result = allocate_pinned(to, bytes);
    count_resource(!result);
    return result;
}

static int release(void *memory) {
    count_resource(-1);
    free(memory);
    return 0;
}

static int copy(void *to, const void *from, size_t bytes) {
    return driver_call() ?: !memcpy(to, from, bytes);
}

static int wait_for_work(void) {
    atomic_fetch_add_explicit(&waits, 1, memory_order_relaxed);
    return driver_call();
}

static int give_version(int *major, int *minor) {
    *major = opened_version / 1000, *minor = opened_version % 1000 / 10;
    return 0;
}

static int compile_program(void *program, int count, const char *const *options) {
    (void)program;
    for (int i = 0; i < count; i++) {
        const char *name = strstr(options[i], "-arch=") ? strchr(options[i], '=') + 1 : NULL;
        for (size_t at = 0; name && at <= strlen(name); at++)
            atomic_store_explicit(&architecture[at], name[at], memory_order_relaxed);
    }
    return compiler_call();
}

static int create_program(void) {
    int result = compiler_call();
    count_resource(!result);
    return result;
}

static int destroy_program(void) { return release(NULL); }

static int give_output_size(void *program, size_t *to) {
    (void)program;
    return ANSWER(compiler_call, to, 1);
}

static int give_output(void *program, char *to) {
    (void)program;
    return ANSWER(compiler_call, to, '\0');
}

static const struct {
    const char *name;
    void *function;
} functions[] = {
    {"cuInit", succeed},
    {"cuGetErrorName", give_error_text},
    {"cuGetErrorString", give_error_text},
    {"cuDeviceGetAttribute", give_attribute},
    {"cuDeviceGetName", give_name},
    {"cuCtxGetCurrent", give_context},
    {"cuCtxGetDevice", give_device},
    {"cuCtxGetId", give_context_id},
    {"cuCtxSynchronize", wait_for_work},
    {"cuStreamSynchronize", wait_for_work},
    {"cuMemAlloc_v2", allocate},
    {"cuMemFree_v2", release},
    {"cuMemcpy", copy},
    {"cuMemHostAlloc", allocate_pinned},
    {"cuPointerGetAttribute", give_pointer_fact},
    {"cuModuleLoadData", give_handle},
    {"cuModuleUnload", succeed},
    {"cuModuleGetFunction", give_handle},
    {"cuFuncGetAttribute", give_zero},
    {"nvrtcVersion", give_version},
    {"nvrtcCreateProgram", create_program},
    {"nvrtcDestroyProgram", destroy_program},
    {"nvrtcCompileProgram", compile_program},
    {"nvrtcGetProgramLogSize", give_output_size},
    {"nvrtcGetProgramLog", give_output},
    {"nvrtcGetCUBINSize", give_output_size},
    {"nvrtcGetCUBIN", give_output},
};

void *__real_dlopen(const char *name, int flags);

void *__wrap_dlopen(const char *name, int flags) {
    if (strstr(name, "libcuda") || strstr(name, "builtins"))
        return &handle;
    bool is_13 = strstr(name, ".so.13") && !*environment("NIBBLE_NVRTC");
    opened_version = is_13 ? nvrtc_13 : nvrtc_12;
    return opened_version ? &handle : __real_dlopen("/absent.so", flags);
}

int __wrap_dlclose(void *library) { return library != &handle; }

void *__wrap_dlsym(void *library, const char *name) {
    (void)library;
    for (int i = 0; i < NIB_COUNT(functions); i++)
        if (!strcmp(name, functions[i].name))
            return functions[i].function;
    return driver_call;
}
