/* What the back end needs of the driver, NVRTC and the kernel cache. */
#ifndef NIB_CUDA_GPU_H
#define NIB_CUDA_GPU_H

#include "base/base.h"
#include "plan/kernel_spec.h"
#include "plan/profile.h"

/* ---- Contexts and memory ---- */

typedef struct gpu {
    void *context;
    char name[128];
    profile profile;        /* its target's, with its own sizes and rates */
    int unknown_capability; /* its own, if that is not its target's */
} gpu;

/* The caller's context. A thread with none is given device 0's primary context. */
nib_status context_ensure(void **context);

/* That context, with its GPU's name and profile. */
nib_status gpu_current(gpu *device);

/* Gives a thread with no context this one; fails, naming both devices, if it has another. */
nib_status gpu_enter(const gpu *device);

nib_status gpu_alloc(size_t bytes, void **memory);
void gpu_free(void *memory);
nib_status gpu_copy(void *to, const void *from, size_t bytes);
nib_status gpu_time(nib_timed_work work, void *context, int32_t calls, double *microseconds);
nib_status gpu_wait(void *stream);

/* Refuses, by `name`, a pointer that the GPU cannot address. NULL passes. Safe under capture. */
nib_status gpu_check_pointer(const void *pointer, const char *name);

/* Packed weights must lie on the current GPU itself, even if it can address another's. */
nib_status gpu_check_weights(const void *packed);

/* Zeroed words, at one address for host and GPU, that carry a kernel's findings back. */
enum { MAILBOX_WORDS = 128 };
nib_status mailbox_take(int32_t **words);
void mailbox_return(int32_t *words);

/* ---- Kernels ---- */

/* Loaded in one context, allowed all of its shared memory, and kept until the process ends. */
typedef struct kernel kernel;

/* From memory, a bundle or the cache; what is missing is compiled in parallel. Specs may repeat. */
nib_status kernels_load(const gpu *device, const kernel_spec *specs, int count,
                        const kernel **kernels);

/* How a loaded kernel did in its check against another. */
typedef enum verdict { VERDICT_NONE, VERDICT_RIGHT, VERDICT_WRONG } verdict;
verdict kernel_verdict(const kernel *code);
void kernel_judge(const kernel *code, verdict result);

/* Whether kernels_load can get it: NVRTC is present, or a bundle or the cache holds it. */
bool kernel_available(const kernel_spec *spec);

nib_status kernels_write_bundle(const kernel_spec *specs, int count, const char *folder,
                                int32_t *files);

/* A hash of all that decides the cubin except the compiler's version, which a bundle ignores. */
uint64_t kernel_key(const kernel_spec *spec);

/* Refuses a target that this version of NVRTC cannot compile for, saying what to install. */
nib_status compiler_check_target(int version, nib_target target);

/* Always compiles. `log` has ptxas's resource report. The caller frees both. */
nib_status kernel_compile(const kernel_spec *spec, void **cubin, size_t *bytes, char **log);

typedef struct launch {
    unsigned grid[3]; /* a zero in y or z means 1 */
    int threads, smem_bytes;
    int cluster; /* blocks per cluster, along x; 0 or 1 for none */
    bool pdl;    /* ignored before sm90 */
    void *stream;
} launch;

nib_status kernel_launch(const kernel *kernel, const launch *how, const void *args);

/* ---- Tensor maps ---- */

typedef struct tensor_map_desc {
    const void *base;
    int element_bytes; /* 1, 2, 4 or 8, as unsigned integers; reads out of bounds give zero */
    int rank;
    uint64_t extent[5]; /* innermost first */
    uint64_t stride[5]; /* bytes; stride[0] is unused */
    uint32_t box[5];
    int swizzle_bytes; /* 0, 32, 64 or 128 */
} tensor_map_desc;

/* `map` is 128 bytes, aligned to 128. */
nib_status tensor_map_encode(const tensor_map_desc *desc, void *map);

#endif
