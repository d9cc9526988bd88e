/* The thread's floating-point mode: rounding direction, flushing of subnormals, and traps.
 *
 * A caller may have set any, and Nibble's arithmetic assumes the default. So each public call that
 * computes, and each task on another thread, starts with DEFAULT_FLOAT_MODE(). When its block ends,
 * the thread has its own mode and exception flags again. */
#ifndef NIB_FLOAT_MODE_H
#define NIB_FLOAT_MODE_H

#include <stdbool.h>

#define DEFAULT_FLOAT_MODE()                                                                       \
    __attribute__((cleanup(float_mode_set), unused)) float_mode callers_mode = float_mode_reset()

#ifdef __x86_64__
/* MXCSR alone: <fenv.h> takes hundreds of cycles over the x87 unit, which Nibble never uses. The
 * default here has every flag raised, since raising one can stall the pipeline. */
typedef unsigned float_mode;
enum { MXCSR_DEFAULT = 0x1FBF, MXCSR_FLUSH = 0x8040 };

static inline void float_mode_set(const float_mode *mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(*mode) : "memory");
}

/* Within the default mode, for loops that need no subnormals: an instruction that meets one can
 * take a hundred times as long. */
static inline void flush_subnormals(bool flush) {
    float_mode_set(&(float_mode){MXCSR_DEFAULT | (flush ? MXCSR_FLUSH : 0)});
}

static inline float_mode float_mode_reset(void) {
    float_mode previous;
    __asm__ volatile("stmxcsr %0" : "=m"(previous));
    flush_subnormals(false);
    return previous;
}
#else
#include <fenv.h>

typedef fenv_t float_mode;

static inline void float_mode_set(const float_mode *mode) { fesetenv(mode); }
static inline void flush_subnormals(bool flush) { (void)flush; }

static inline float_mode float_mode_reset(void) {
    float_mode previous;
    fegetenv(&previous);
    fesetenv(FE_DFL_ENV);
    return previous;
}
#endif

#endif
