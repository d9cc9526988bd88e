/* The text of every file under kernels/, embedded by the build. */
#ifndef NIB_CUDA_SOURCES_H
#define NIB_CUDA_SOURCES_H

/* A name is relative to kernels/, as an #include spells it. */
extern const char *const kernel_source_names[], *const kernel_source_texts[];
extern const int kernel_source_count;

#endif
