/* Output that appears whole or not at all, and the safetensors files written into it. */
#ifndef NIBBLE_CLI_OUTPUT_H
#define NIBBLE_CLI_OUTPUT_H

#include "cli.h"

/* ---- Staging (output.c) ----
 *
 * A command has one output. It is written under a hidden name on the same file system, which is
 * removed if the program fails or is interrupted, and is renamed by output_commit. What a killed
 * program leaves is removed by the next one that writes there. */

/* Call before any thread starts. */
void output_init(void);

/* Each returns the path to write to. A file replaces what is there. A folder must be new or empty,
 * unless `merge` lets its files join an existing one. */
const char *output_begin_file(const char *path);
const char *output_begin_folder(const char *path, bool merge);

/* The last thing that may fail, so print the command's result first. */
void output_commit(void);

/* Dies if `path` is one of the model's files. */
void output_protect(const char *path, const nib_model *model);

/* Files within the output. Errors name the output's final path. */
int output_open(const char *path);
void output_write(int file, int64_t offset, const void *data, size_t bytes);
void output_close(int file);

/* ---- Safetensors (writer.c) ---- */

typedef struct stored_tensor {
    const char *name, *dtype;
    int32_t rank;
    int64_t shape[NIB_MAX_RANK];
    int64_t bytes;
    int64_t offset; /* in the file; set by safetensors_create */
} stored_tensor;

/* With the type and shape of `tensor`. */
stored_tensor stored_like(const char *name, const nib_tensor *tensor);

/* Lays the tensors out, each aligned to its type, and writes the header. Returns the open file. */
int safetensors_create(const char *path, stored_tensor *tensors, int64_t count);

/* How safetensors spells F32, BF16 or F16, and the bytes in one. */
const char *float_dtype(nib_format format);
static inline int64_t float_bytes(nib_format format) { return format == NIB_F32 ? 4 : 2; }

#endif
