/* The text of every file under kernels/, embedded by the build. */
#ifndef NIB_CUDA_SOURCES_H
#define NIB_CUDA_SOURCES_H

typedef struct kernel_source {
    const char *name; /* relative to kernels/, as an #include spells it */
    const char *text;
} kernel_source;

extern const kernel_source kernel_sources[];
extern const int kernel_source_count;

#endif
