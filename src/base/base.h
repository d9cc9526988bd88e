/* Small things that every layer uses. */
#ifndef NIB_BASE_H
#define NIB_BASE_H

#include "nibble.h"

#include <string.h>

#define NIB_TRY(call)                                                                              \
    do {                                                                                           \
        nib_status status_ = (call);                                                               \
        if (status_ != NIB_OK)                                                                     \
            return status_;                                                                        \
    } while (0)

/* The status is spelled out so that static analysis can see it. */
#define FAIL(status, ...) (nib_set_error(status, __VA_ARGS__), status)
#define BAD_ARGUMENT(...) FAIL(NIB_ERROR_ARGUMENT, __VA_ARGS__)
#define UNSUPPORTED(...) FAIL(NIB_ERROR_UNSUPPORTED, __VA_ARGS__)
#define OUT_OF_MEMORY() FAIL(NIB_ERROR_MEMORY, "out of host memory in %s", __func__)

/* As NIB_TRY, for what an allocator has given. */
#define CHECK_ALLOCATED(pointer) NIB_TRY((pointer) ? NIB_OK : OUT_OF_MEMORY())

/* A call that succeeds leaves nib_last_error() as it was, though on its way it may reject plans, or
 * find no compiler and use a bundle. The API layer makes such calls through this, never nested. */
#define QUIETLY(call) (error_set_aside(), error_restore_unless(call))
void error_set_aside(void);
nib_status error_restore_unless(nib_status failure);

/* Between two releases of a struct that starts with its size. Copies the fields that both have, and
 * zeroes those that only `to` has. */
static inline void struct_write(void *to, size_t to_size, const void *from, size_t from_size) {
    size_t shared = to_size < from_size ? to_size : from_size;
    memcpy(to, from, shared);
    memset((char *)to + shared, 0, to_size - shared);
    memcpy(to, &to_size, sizeof to_size);
}

#define NIB_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
static inline int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }

/* Of positive numbers. */
static inline int64_t gcd_i64(int64_t a, int64_t b) { return a % b ? gcd_i64(b, a % b) : b; }
static inline int64_t lcm_i64(int64_t a, int64_t b) { return a / gcd_i64(a, b) * b; }

#endif
