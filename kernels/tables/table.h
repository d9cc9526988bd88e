/* The tables in this folder are valid as C and as CUDA C, so that the host and the kernels read the
 * same rows. A kernel picks its row at compile time. */
#ifndef NIB_TABLES_TABLE_H
#define NIB_TABLES_TABLE_H

#ifdef __CUDACC__
#define TABLE constexpr
#define TABLE_FUNCTION static __device__ __forceinline__ constexpr
#else
#define TABLE static const
#define TABLE_FUNCTION static inline
#endif

#endif
