/* The CPU back end. Its prepared form is standard form. */
#ifndef NIB_CPU_H
#define NIB_CPU_H

#include "backend/backend.h"
#include "backend/shape.h"
#include "base/float_mode.h"
#include "cpu/kernels.h"

typedef struct cpu_op {
    nib_weights_desc desc;
    nib_options options; /* with cpu_level and cpu_threads filled in */
    cpu_route route;
    cpu_packing packing;
    const uint8_t *packed;
} cpu_op;

/* ---- Threads ---- */

typedef void (*cpu_task)(void *argument, int64_t index);

/* Runs the tasks with the parallel_for in `options` (which may be NULL), or else on the pool's
 * threads. `work`, about one unit for each cycle of one thread, decides how many are worth waking.
 */
void cpu_parallel(const nib_options *options, cpu_task task, void *argument, int64_t count,
                  double work);

int cpu_thread_count(const nib_options *options);

/* Puts `threads`, if given, in place of those in `options`. */
void cpu_replace_threads(nib_options *options, const nib_threads *threads);

/* In processors, rounded up, or INT_MAX if there is none. The arguments are /proc/self/cgroup and
 * /sys/fs/cgroup. */
int cpu_quota(const char *groups_file, const char *mount);

/* So that no run has to. */
void cpu_start_threads(const nib_options *options);

double cpu_microseconds(void);

/* ---- Arithmetic ---- */

/* Where the gate (half 0) or the up value (half 1) of one of `outputs` lies. */
static inline int64_t half_index(nib_halves halves, int64_t outputs, int64_t output, int half) {
    return halves == NIB_HALVES_INTERLEAVED ? 2 * output + half : output + half * outputs;
}

/* `scratch` has that many bytes, and is aligned to 16. */
size_t cpu_scratch_bytes(const cpu_op *op, int64_t m);
void cpu_multiply(const cpu_op *op, const nib_matrix *x, const nib_run_args *args, void *scratch);

nib_status cpu_run(const void *op, const nib_run_args *args);

/* ---- Routing ---- */

enum { NO_EXPERT = -1 };

static inline int64_t integer_at(const void *array, bool is_int64, int64_t index) {
    return is_int64 ? ((const int64_t *)array)[index] : ((const int32_t *)array)[index];
}

/* Of ids that lie in rows of `cols`. */
static inline int64_t id_at(const void *ids, bool is_int64, int64_t cols, int64_t stride,
                            int64_t index) {
    return integer_at((const char *)ids + index / cols * stride, is_int64, index % cols);
}

/* `map` may be NULL. */
static inline int32_t local_expert(int64_t id, const int32_t *map, int32_t map_size,
                                   int32_t experts) {
    if (map)
        id = id >= 0 && id < map_size ? map[id] : NO_EXPERT;
    return id >= 0 && id < experts ? (int32_t)id : NO_EXPERT;
}

/* Turns each of `places` from an expert into its position in a stable order by expert. NO_EXPERT
 * stays. `offsets` receives where each expert starts, and then the end. */
void cpu_sort_by_expert(int32_t *places, int64_t count, int32_t experts, int32_t *offsets);

nib_status cpu_moe_run(const moe_layer *layer, const nib_moe_args *args);

#endif
