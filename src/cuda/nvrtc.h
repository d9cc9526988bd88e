/* Finding and opening NVRTC, and the part of its API that Nibble calls. */
#ifndef NIB_CUDA_NVRTC_H
#define NIB_CUDA_NVRTC_H

#include <limits.h>

#include "plan/profile.h"

enum { NVRTC_OUT_OF_MEMORY = 1 };

/* X(name, result, parameters...). An int result is 0 or an error. */
#define NVRTC_FUNCTIONS(X)                                                                         \
    X(nvrtcVersion, int, int *major, int *minor)                                                   \
    X(nvrtcGetErrorString, const char *, int error)                                                \
    X(nvrtcCreateProgram, int, void **program, const char *text, const char *name, int headers,    \
      const char *const *header_texts, const char *const *header_names)                            \
    X(nvrtcDestroyProgram, int, void **program)                                                    \
    X(nvrtcCompileProgram, int, void *program, int count, const char *const *options)              \
    X(nvrtcGetProgramLogSize, int, void *program, size_t *bytes)                                   \
    X(nvrtcGetProgramLog, int, void *program, char *log)                                           \
    X(nvrtcGetCUBINSize, int, void *program, size_t *bytes)                                        \
    X(nvrtcGetCUBIN, int, void *program, char *cubin)

typedef struct nvrtc_library {
#define DECLARE(name, result, ...) result (*(name))(__VA_ARGS__);
    NVRTC_FUNCTIONS(DECLARE)
#undef DECLARE
    int version; /* 1000 * major + 10 * minor */
    char path[PATH_MAX];
} nvrtc_library;

/* One for $NIBBLE_NVRTC, and one for each usual name. A version of 0 marks one that is not open. */
#define NVRTC_NAMES 5
extern nvrtc_library nvrtc_libraries[NVRTC_NAMES];

/* $NIBBLE_NVRTC if set. Else one that suits the target and any driver that is loaded, with those
 * that the process has loaded first; else any, which will be refused by name. NIB_CPU stands for
 * any target. A failure is not remembered, so a program may load NVRTC itself and try again. */
nib_status nvrtc_load(nib_target target, const nvrtc_library **library);

/* The versions that suit. */
version_range nvrtc_wanted(nib_target target);

/* Whether nvrtc_load would find its library already in the process, and so be quick. */
bool nvrtc_resident(nib_target target);

/* A variable's value, or "" if it is unset or the program is privileged. */
const char *environment(const char *name);

#endif
