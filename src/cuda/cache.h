/* Cubins on disk.
 *
 *     ROOT/ENTRY-KEY.cubin             a bundle, if NIBBLE_CACHE_DIR names it
 *     ROOT/nvrtc-X.Y/ENTRY-KEY.cubin   what that compiler has built
 *     ROOT/compiler-HASH               which NVRTC was last found under this environment
 *     ROOT/tuned-plans.txt             see tuned.c
 *
 * Any other file is its content followed by a checksum, and appears by a rename, whole or not at
 * all.
 */
#ifndef NIB_CUDA_CACHE_H
#define NIB_CUDA_CACHE_H

#include "cuda/gpu.h"

#include <stdio.h>

typedef struct cubin {
    const kernel_spec *spec;
    uint64_t key; /* kernel_key(spec) */
    void *data;   /* from malloc; NULL until it is read or compiled */
    size_t bytes;
} cubin;

/* The version of the target's NVRTC, or 0 if there is none. Loading NVRTC takes from 8 ms to, off a
 * cold disk, 300, so the cache's note of it is believed while the library's file is unchanged. */
int cache_compiler_version(nib_target target);

/* Each read fills in the data, or is a miss. Version 0 takes any compiler's entry. */
bool bundle_read(cubin *entry);
bool cache_read(cubin *entry, int version);

/* For what that version of NVRTC has built. A failure only means a later miss. */
void cache_write(const cubin *entry, int version);

/* Opens ROOT/name as fopen does, and for a write makes the folder first. */
FILE *cache_open(const char *name, const char *mode);

nib_status bundle_check_folder(const char *folder);

/* Writes them all, or adds no file to the folder. */
nib_status bundle_write(const cubin *entries, int count, const char *folder);

#endif
